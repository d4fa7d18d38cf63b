"""`mxpool check` on the CPU. `gpu/` and `stand_in/` try it on other devices."""

import re

import mxnet as mx
import pytest
from processes import python, script

from mxpool import check
from mxpool.check import model
from mxpool.ops.pooling.cases import CASES


def test_all_is_right():
    report = python("-m", "mxpool", "check", MXPOOL_PLAN_CACHE_MB=100, SECRET="hidden")
    assert re.search(r"^settings .*MXPOOL_PLAN_CACHE_MB=100", report, re.MULTILINE)
    assert "MXNet     1.9.1" in report and "hidden" not in report
    assert re.search(r"converted model, NHWC float32 +ok +inference \de-0\d", report)
    assert report.endswith(f"\n{len(CASES) + 1} ok\n")


def test_without_mxnet_it_takes_numpy_arrays():
    source = """
        import sys
        sys.modules["mxnet"] = None
        from mxpool import cli
        cli.main()
    """
    report = script(source, "check", "cpu")
    assert "cpu, through NumPy" in report and report.endswith(f"\n{len(CASES)} ok, 1 skipped\n")


def test_an_unknown_device_is_named():
    assert "no device 'tpu', only cpu" in python("-m", "mxpool", "check", "tpu", status=1)


def slightly_off(stock):
    return lambda x, **params: stock(x, **params) * 1.001


def raising(stock):
    return lambda x, **params: stock(x, **params | {"stride": (0, 0)})


@pytest.mark.parametrize(
    ("fault", "row"),
    [
        (slightly_off, "DIFFERS  inference 1e-03  output 1e-03  gradient 1e-03"),
        (raising, "FAILED   MXNetError: .*stride"),
    ],
)
def test_a_fault_is_reported_and_the_rest_still_runs(fault, row, monkeypatch, capsys):
    monkeypatch.setattr(check, "CASES", CASES[:1])
    monkeypatch.setattr(model, "errors_on", lambda context: {"output": (0, 0)})
    monkeypatch.setattr(mx.nd, "Pooling", fault(mx.nd.Pooling))
    assert not check.check(["cpu"])
    report = capsys.readouterr().out
    assert re.search(f"max 3/2, NCHW float32 +{row}", report) and report.endswith(", 1 ok\n")


def test_a_model_in_the_wrong_layout_is_found(monkeypatch):
    convert = model.to_channels_last

    def mirrored(net):
        weight = net[0].weight
        weight.set_data(weight.data().swapaxes(2, 3))
        return convert(net)

    monkeypatch.setattr(model, "to_channels_last", mirrored)
    assert all(error > most for error, most in model.errors_on(mx.cpu()).values())
