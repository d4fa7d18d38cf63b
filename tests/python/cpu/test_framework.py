"""What every operator gets from the framework, and the manual's way to add one."""

import re
import shutil
from pathlib import Path

import mxnet as mx
import pytest
from processes import ROOT, python, script

import mxpool
from mxpool.native import loader, protocol


def test_the_manuals_new_operator_works(tmp_path):
    """Its blocks start with the file that they are, or that they change a line of."""
    package = Path(mxpool.__file__).parent
    shutil.copytree(package, tmp_path / "mxpool", ignore=shutil.ignore_patterns("__pycache__"))
    page = (ROOT / "docs/extending.md").read_text()
    for path, source in re.findall(r"```python\n# (mxpool/\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(source)
    for path, lines in re.findall(r"```diff\n# (mxpool/\S+)\n(.*?)```", page, re.DOTALL):
        text = (tmp_path / path).read_text()
        for context, added in re.findall(r"^ (.*\n)\+(.*\n)", lines, re.MULTILINE):
            assert text.count(context) == 1, context
            text = text.replace(context, context + added)
        (tmp_path / path).write_text(text)
    (use,) = re.findall(r"```python\n(import .*?)```", page, re.DOTALL)
    assert python("-c", use + "print(mxpool.__file__)", cwd=tmp_path).startswith(str(tmp_path))


def test_any_number_of_outputs_with_their_own_dtypes():
    """An operator that copies x to three outputs, around one that it leaves alone."""
    source = """
        import mxnet as mx, mxpool, numpy as np
        from mxpool.core.dtypes import DTYPES
        from mxpool.core.operator import Operator, Plan, Signature
        from mxpool.core.parameters import Parameters
        from mxpool.jit.sweep import Matrix
        from mxpool.native.registration import register
        from mxpool.ops.elementwise.sums import clear
        from mxpool.ops.registry import OPERATORS

        def copy(cell, x, y):
            cell.store(y, cell.load(x))

        def weigh(cell, a, b, c, total):
            cell.store(total, cell.load(a) + cell.load(b) * 10 + cell.load(c) * 100)

        class Copies(Plan):
            matrix = Matrix(2, 3, DTYPES["float32"])
            def forward(self, routine):
                for name in ("output", "b", "c"):
                    routine.run(self.matrix.per_element(copy), routine["data"], routine[name])
                clear(routine, routine["count"], 6, DTYPES["int32"])
            def backward(self, routine):
                arrays = (routine[name] for name in ("dy", "d_b", "d_c", "d_data"))
                routine.run(self.matrix.per_element(weigh), *arrays)

        class Fan(Operator):
            name, doc, params = "_contrib_Fan", "", Parameters
            def signature(self, params):
                return Signature(outputs=("output", "count", "b", "c"), dtypes={"count": "int32"})
            def shapes(self, params, known):
                return dict.fromkeys(self.signature(params).arrays, known["data"])
            def plan(self, params, shapes, dtype, gpu):
                return Copies()

        register(OPERATORS.setdefault(Fan.name, Fan()))
        x = mx.nd.arange(6).reshape(2, 3)
        for fan in (mx.nd.contrib.Fan, mx.nd.CachedOp(mx.sym.contrib.Fan(mx.sym.var("x")))):
            x.attach_grad("add")
            x.grad[:] = 1000
            with mx.autograd.record():
                a, count, b, c = fan(x)
                total = a + b * 2 + c * 3
            total.backward()
            assert count.dtype == np.int32 and not count.asnumpy().any()
            print(fan(x)[3].sum().asscalar(), x.grad.mean().asscalar())
    """
    assert script(source).split() == ["15.0", "1321.0"] * 2


POOLINGS = {
    "fixed": (
        lambda x: mx.sym.Pooling(x, kernel=(2, 2), layout="NHWC"),
        (0, 6, 8, 0),
        (2, 6, 8, 4),
    ),
    "adaptive": (lambda x: mx.sym.Pooling(x, output_size=(7, 4)), (0, 0, 9, 9), (2, 5, 9, 9)),
    "unpooling": (
        lambda x: mxpool.max_unpool(x, mx.sym.var("indices"), (7, 4)),
        (0, 0, 3, 2),
        (2, 5, 3, 2),
    ),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_pooling_takes_its_batch_and_channels_from_the_output(name):
    pooling, declared, expected = POOLINGS[name]
    graph = pooling(mx.sym.var("x", shape=declared)) + mx.sym.zeros((2, 5, 7, 4))
    assert graph.infer_shape()[0][0] == expected


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("parallel, failure", "failure, parallel"),
        ("kRecord, kTrain", "kTrain, kRecord"),
        (" 48 112 ", " 48 120 "),
        ("scratch: ", "scratch: 1"),
    ],
)
def test_a_bridge_with_other_declarations_is_refused(ours, theirs):
    layouts = loader.bridge().mxpool_layouts().decode()
    assert ours in layouts
    with pytest.raises(ImportError, match="built from other sources"):
        protocol.check(layouts.replace(ours, theirs))


def test_a_second_import_patches_nothing_again():
    source = """
        import sys, gc, mxnet as mx, mxpool
        bind = mx.sym.Symbol.bind
        for name in [name for name in sys.modules if name.startswith("mxpool")]:
            del sys.modules[name]
        del mxpool
        gc.collect()
        import mxpool
        print(mx.sym.Symbol.bind is bind, mx.nd.Pooling(mx.nd.ones((1, 1, 4)), output_size=3).shape)
    """
    assert script(source) == "True (1, 1, 3)\n"
