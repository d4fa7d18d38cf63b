import re

import mxnet as mx
import numpy as np
import pytest
from driving import check_pooling
from hypothesis import given
from processes import python, script
from strategies import problems, seeded

import mxpool

AVERAGE = {"pool_type": "avg", "layout": "NHWC"}


@pytest.mark.parametrize(
    ("dtype", "params", "reason"),
    [
        ("float32", {"kernel": (3, 3), "pad": (1, 1), **AVERAGE}, "onednn: MXPOOL_BACKEND"),
        ("float32", {"global_pool": True, **AVERAGE}, "onednn"),
        ("float32", {"output_size": 7, **AVERAGE}, "onednn"),
        ("float32", {"output_size": 4, **AVERAGE}, "numba .* not evenly spaced"),
        ("float32", {"kernel": (2, 2)}, "numba .* NaN"),
        ("float64", {"kernel": (2, 2), **AVERAGE}, "numba .* only in float32"),
        ("float32", {"kernel": (1, 1), "pad": (1, 1), **AVERAGE}, "numba .* no data"),
        (
            "float32",
            {
                "kernel": (3, 3),
                "stride": (2, 2),
                "pad": (1, 1),
                "pooling_convention": "full",
                **AVERAGE,
            },
            "numba .* past the padding",
        ),
    ],
)
def test_onednn_takes_only_what_it_computes_exactly(dtype, params, reason, monkeypatch):
    assert re.match("numba .*default", mxpool.explain((2, 14, 14, 32), dtype, **params))
    monkeypatch.setenv("MXPOOL_BACKEND", "onednn")
    assert re.match(reason, mxpool.explain((2, 14, 14, 32), dtype, **params))


@seeded(600)
@given(problems(["float32"], ["avg"]))
def test_onednn_matches_the_reference(problem):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MXPOOL_BACKEND", "onednn")
        check_pooling(
            problem.data(), problem.params, grad_req=("write", "add")[problem.seed % 4 == 0]
        )


def test_onednn_really_runs(backend):
    source = """
        import mxpool, mxnet as mx
        x = mx.nd.ones((1, 8, 8, 4))
        x.attach_grad()
        with mx.autograd.record():
            y = mx.nd.Pooling(x, output_size=4, pool_type="avg", layout="NHWC")
        y.backward()
        mx.nd.waitall()
    """
    log = script(source, ONEDNN_VERBOSE=1)
    assert log.count("onednn_verbose,exec,cpu,pooling") == (2 if backend == "onednn" else 0)


def test_an_unknown_backend_is_named(monkeypatch):
    monkeypatch.setenv("MXPOOL_BACKEND", "cuda")
    with pytest.raises(mx.MXNetError, match="MXPOOL_BACKEND is 'cuda'"):
        mx.nd.Pooling(mx.nd.ones((1, 1, 4)), kernel=2)
    with pytest.raises(ValueError, match="MXPOOL_BACKEND is 'cuda'"):
        mxpool.ops.pool(np.ones((1, 1, 4)), kernel=2)


@pytest.fixture
def target(tmp_path):
    """As `pip install --target` leaves oneDNN's package: without the library."""
    record = tmp_path / "a/b/onednn_cpu_gomp-2023.2.0.dist-info/RECORD"
    record.parent.mkdir(parents=True)
    record.write_text("../../libdnnl.so.3,,\n")
    record.with_name("METADATA").write_text("Name: onednn-cpu-gomp\nVersion: 2023.2.0\n")
    return record.parents[1]


def test_onednn_is_found_behind_a_target_folder(target):
    assert "oneDNN    3.2" in python("-m", "mxpool", "info", PYTHONPATH=target)


def test_a_missing_onednn_is_named_with_its_cure(target):
    source = """
        import functools, sys, mxnet as mx, mxpool.cli
        from importlib import metadata
        metadata.distributions = functools.partial(metadata.distributions, path=[sys.argv.pop()])
        mxpool.cli.main()
        x = mx.nd.ones((1,) * 5)
        try:
            mx.nd.Convolution(x, x, kernel=(1, 1, 1), num_filter=1, no_bias=True, layout="NDHWC")
        except mx.MXNetError as error:
            print(error)
    """
    message = "libdnnl.so.3 is missing.*pip install.* without --target"
    assert re.search(f"{message}\n(?s:.*){message}", script(source, "info", target))
