import re
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ROOT, python

from mxpool.patches import PATCHES


def test_info():
    settings, patches = python("-m", "mxpool", "info").split("patches\n")
    lines = dict(line.split(None, 1) for line in settings.splitlines())
    assert all(f"  {target}\n      {reason}\n" in patches for target, reason, _ in PATCHES)
    assert lines["MXNet"] == "1.9.1 (mxnet)" and lines["oneDNN"].startswith("3.")
    assert {"mxpool", "Numba", "ISA", "threads", "backends"} <= lines.keys()


@pytest.mark.parametrize(
    "command", [[sys.executable, "-m", "mxpool"], [Path(sys.executable).with_name("mxpool")]]
)
def test_run_is_like_python(command, tmp_path):
    (tmp_path / "neighbour.py").write_text("SIZE = 3")
    (tmp_path / "user.py").write_text(
        "import sys, mxnet as mx, neighbour\n"
        "y = mx.nd.Pooling(mx.nd.ones((1, 1, 8)), output_size=neighbour.SIZE)\n"
        "print(__name__, y.shape, sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    result = subprocess.run(
        [*command, "run", tmp_path / "user.py", "--help", "-x"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (7, "__main__ (1, 1, 3) ['--help', '-x']\n")


def test_run_accelerates_and_reports_even_if_the_script_fails(tmp_path):
    (tmp_path / "user.py").write_text(
        "import mxnet as mx\n"
        "net = mx.gluon.model_zoo.vision.squeezenet1_1()(mx.sym.var('data'))\n"
        "net.simple_bind(mx.cpu(), 'null', data=(1, 3, 224, 224))\n"
        "raise SystemExit(3)\n"
    )
    report = python(
        "-m", "mxpool", "run", "--accelerate", "--report", tmp_path / "user.py", status=3
    )
    assert "channels-last; convolutions: 26" in report


def test_run_names_a_missing_script():
    assert "no script at nowhere.py" in python("-m", "mxpool", "run", "nowhere.py", status=1)


def test_demo():
    assert python("-m", "mxpool", "demo").count("agree") == 11


def test_the_digits_example_learns():
    output = python("-m", "mxpool", "run", ROOT / "examples/train_digits.py")
    assert float(re.findall(r"test accuracy ([\d.]+)", output)[-1]) > 0.95


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/operator.md",
        "docs/gluon.md",
        "docs/tools.md",
        "docs/channels-last.md",
        "docs/convolution.md",
        "docs/accelerate.md",
        "docs/int8.md",
        "docs/bfloat16.md",
    ],
)
def test_the_python_in_the_manual_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    python("-c", "\n".join(blocks), cwd=tmp_path)
