"""A real CUDA wheel on stand-in CUDA libraries: whose pooling a GPU runs, and why."""

import re

from processes import python, script

from mxpool.native.abi import builds

#: The stand-in NVRTC has the name of the one that the wheel links to.
HAS_OLD_NVRTC = builds.wheel() < "mxnet-cu112"

#: Prints what reached the stand-in cuDNN, the warnings, and then the refusal of a new feature.
POOLING = """
    import sys, warnings, mxnet as mx, mxpool, numpy as np
    x = mx.nd.array(np.full((1, 1, 4, 4), 3), mx.gpu())
    x.attach_grad()
    with warnings.catch_warnings(record=True) as notes, mx.autograd.record():
        y = mx.nd.Pooling(x, kernel=(2, 2))
    y.backward(mx.nd.array(np.full(y.shape, 5), mx.gpu()))
    print(x.grad.asnumpy().ravel()[:3], [str(each.message) for each in notes])
    try:
        mx.nd.Pooling(x, output_size=3)
    except mx.MXNetError as error:
        print(error)
"""


def assert_stock_runs(output, because, warns):
    assert output.startswith("[3. 4. 5.] [")
    assert (f"GPUs run stock's pooling: {because}" in output) == warns
    assert f"needs mxpool's kernels on a GPU, but {because}" in output


def test_the_setting_keeps_stock():
    output = script(POOLING, MXPOOL_GPU_BACKEND="stock")
    assert_stock_runs(output, "MXPOOL_GPU_BACKEND is stock", warns=False)


def test_an_old_cupy_leaves_pooling_to_stock(tmp_path):
    (tmp_path / "cupy").mkdir()
    (tmp_path / "cupy/__init__.py").touch()
    (tmp_path / "cupy/_version.py").write_text("__version__ = '9.6.0'")
    assert_stock_runs(script(POOLING, cwd=tmp_path), "CuPy 9.6.0 is older than 13", warns=True)


def test_the_toolkit_decides_otherwise():
    if HAS_OLD_NVRTC:
        assert_stock_runs(script(POOLING), "no NVRTC of CUDA 11.2 or later", warns=True)
    else:  # the real CuPy then finds that the driver is not real
        assert "failed their check on gpu(0)" in script(POOLING, status=1)


def test_pooling_on_the_cpu_leaves_cupy_alone():
    source = """
        import sys, mxnet as mx, mxpool
        mx.nd.Pooling(mx.nd.ones((1, 1, 4)), kernel=2).wait_to_read()
        print("cupy" in sys.modules)
    """
    assert script(source) == "False\n"


def test_a_bad_setting_is_named():
    message = "MXPOOL_GPU_BACKEND is 'cudnn', but must be stock or unset"
    assert message in script(POOLING, status=1, MXPOOL_GPU_BACKEND="cudnn")


def test_check_skips_what_stock_lacks(monkeypatch):
    monkeypatch.setenv("MXPOOL_GPU_BACKEND", "stock")
    report = python("-c", "from mxpool.check import check; print(check(['gpu0']))")
    assert f"MXNet     1.9.1 ({builds.wheel()})" in report
    assert "GPUs      stock's pooling, since MXPOOL_GPU_BACKEND is stock" in report
    assert re.search(r"max adaptive.* skipped  stock's pooling has no output_size", report)
    assert re.search(r"max 3/2, NCHW float32 +DIFFERS", report)  # the stand-in computes nothing
    assert report.endswith("False\n")
