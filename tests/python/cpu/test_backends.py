import re

import mxnet as mx
import numpy as np
import pytest
from driving import check_pooling
from hypothesis import given
from processes import script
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
