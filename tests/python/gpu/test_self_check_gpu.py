"""The check that a GPU's kernels pass before MXNet uses them, with the kernels on the host."""

import itertools

import host_gpu
import pytest
from host_gpu import counter

from mxpool import ops
from mxpool.backends import cuda
from mxpool.ops.pooling import self_check
from mxpool.ops.pooling.cases import EACH_STRATEGY

NUMBERS = itertools.count(5)  # a device remembers its kernels, and that they passed


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setattr(cuda, "gpu", host_gpu.gpu)


def compile_edited(monkeypatch, edit):
    compiled = host_gpu.compiled
    monkeypatch.setattr(host_gpu, "compiled", lambda text: compiled(edit(text)))


def test_it_covers_each_strategy_in_both_directions_and_runs_once(monkeypatch):
    sources, number = [], next(NUMBERS)
    compile_edited(monkeypatch, lambda text: sources.append(text) or text)
    before = counter("kernels_run")
    for _ in range(2):
        self_check.require(number)
    assert counter("kernels_run") - before == len(sources) == 10
    for words in itertools.product(
        ["Strategy = Unrolled", "Strategy = TableWalk", "= Max", "= Average", "float16", "float32"],
        ["kStaged = true", "kStaged = false"],
        ["kBackward = true", "kBackward = false"],
    ):
        assert any(all(word in source for word in words) for source in sources), words


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "finding"),
    [
        ("Unrolled", "= Average<", "= Sum<", "avg 3/1, NHWC float32: the output"),
        ("kStaged = true", "= AverageGradient", "= Sum", "NCHW float16: the gradient"),
        ("= Max<", "run_tile<KernelKey>(arrays, args);", "", "NCHW float32: the output .* nan"),
    ],
)
def test_it_names_a_wrong_kernel_and_the_way_out(kernel, right, wrong, finding, monkeypatch):
    compile_edited(monkeypatch, lambda text: text.replace(right, wrong) if kernel in text else text)
    with pytest.raises(ops.OperatorError, match=f"{finding}.*MXPOOL_GPU_BACKEND=stock"):
        self_check.require(next(NUMBERS))


def test_no_window_has_two_winners():
    for case in EACH_STRATEGY:
        x = case.inputs[0]
        plane = x[0, ..., 0] if case.params["layout"] == "NHWC" else x[0, 0]
        assert len(set(plane.flat)) == plane.size
