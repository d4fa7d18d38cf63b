"""Running a script in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[3]
#: The variables that hold Numba and oneDNN to each of these instruction sets.
NARROWER_VECTORS = {
    isa: {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "DNNL_MAX_CPU_ISA": isa}
    for isa, name, features in [("AVX2", "haswell", "+avx2,+f16c,+fma"), ("SSE41", "x86-64", "")]
}


def start(*arguments, cwd=None, **environment):
    common = str(Path(__file__).parent)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": common, **{k: str(v) for k, v in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0, timeout=600):
    """What it printed: its output if it is meant to succeed, and its errors if not."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output[-4000:] + errors[-4000:]
    return errors if status else output


def python(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def script(source, *arguments, **options):
    return python("-c", textwrap.dedent(source), *arguments, **options)
