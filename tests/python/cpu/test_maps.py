"""What region pooling and resizing have in common, checked against stock in another process."""

import json
import pickle

import map_cases
import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, numbers, sample, stored
from driving import ndarray
from map_cases import KINDS, case, function, in_layout, run
from numba.core.codegen import get_host_cpu_features
from passes import Fenced
from processes import NARROWER_VECTORS, python, script

import mxpool
from mxpool.core.routine import Pass
from mxpool.jit.threads import team_of
from mxpool.ops.registry import OPERATORS
from mxpool.ops.use import Use

EACH_KIND = pytest.mark.parametrize("kind", KINDS)
EACH_LAYOUT = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
LINEAR = ("ROIAlign", "PSROIPooling", "BilinearResize2D", "nearest", "concat", "sum")


@pytest.fixture(scope="module")
def stock(request, tmp_path_factory):
    seeds = 120 if request.config.getoption("--soak") else 10
    path = tmp_path_factory.mktemp("stock") / "results.pickle"
    python(map_cases.__file__, path, seeds, "float32", "float64", "float16")
    return pickle.loads(path.read_bytes())


def seeds_of(stock):
    return sorted({seed for _, seed, _ in stock})


def assert_same(result, expected, given, layout, dtype="float32"):
    output, gradients = expected
    assert_close(result[0], in_layout(output, layout), dtype)
    for actual, gradient in zip(result[1], given.arranged(gradients, layout), strict=True):
        assert_close(actual, gradient, dtype)


def symbol_of(given, layout):
    inputs = (mx.sym.var(f"x{slot}") for slot in range(len(given.inputs)))
    return function(mx.sym, given.op)(*inputs, **given.params, layout=layout, name="tested")


def fenced(given, layout, at_end):
    """The routines, on arrays beside pages that end the process."""
    device, operator = Fenced(), OPERATORS[given.op]
    params = operator.params.parse(given.params | {"layout": layout})
    node, inputs = operator.signature(params), given.arranged(given.inputs, layout)
    use = Use.of(operator, params, node, [x.shape for x in inputs], ["float32"] * len(inputs), None)
    arrays = {name: np.ones(use.shapes[name], use.dtypes[name]) for name in node.arrays}
    arrays |= {f"d_{name}": arrays[name] for name in node.inputs}
    arrays |= {name: np.float32(x) for name, x in zip(node.inputs, inputs, strict=True)}
    arrays["dy"] = np.float32(in_layout(sample(params.maps(use.shapes, "output")), layout))
    arrays = {name: device.put(array, at_end) for name, array in arrays.items()}
    for pass_ in (Pass.INFER, use.serving(Pass.RECORD, True), Pass.BACKWARD):
        device.run(use, pass_, arrays, add=False)
    return arrays["output"], [arrays[f"d_{name}"] for name in node.inputs]


@EACH_KIND
@EACH_LAYOUT
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_gradients_are_stocks(stock, kind, layout, dtype):
    for seed in seeds_of(stock):
        given = case(kind, seed)
        assert_same(run(given, dtype, layout), stock[kind, seed, dtype], given, layout, dtype)


@EACH_KIND
@EACH_LAYOUT
def test_kernels_stay_inside_their_arrays(stock, kind, layout):
    for seed in seeds_of(stock):
        result = fenced(given := case(kind, seed), layout, at_end=seed % 4 > 0)
        assert_same(result, stock[kind, seed, "float32"], given, layout)


@pytest.mark.parametrize("isa", NARROWER_VECTORS)
def test_narrower_vectors(stock, isa, tmp_path, request):
    if isa == "SSE41" and not request.config.getoption("--soak"):
        pytest.skip("it compiles longest, so it runs with --soak")
    if "+avx512f" not in get_host_cpu_features():
        pytest.skip("the other tests already run on narrow vectors")
    (path := tmp_path / "stock.pickle").write_bytes(pickle.dumps(stock))
    source = """
        import pickle, runpy, sys
        tests, stock = runpy.run_path(sys.argv[1]), pickle.load(open(sys.argv[2], "rb"))
        for kind in tests["KINDS"]:
            for layout in ("NCHW", "NHWC"):
                tests["test_kernels_stay_inside_their_arrays"](stock, kind, layout)
    """
    script(source, __file__, path, **NARROWER_VECTORS[isa])


@pytest.mark.parametrize("kind", ["ROIPooling", "PSROIPooling"])
def test_float16_boxes_have_stocks_edges(stock, kind):
    for seed in seeds_of(stock):
        given = case(kind, seed)
        assert_same(run(given, "float16"), stock[kind, seed, "float16"], given, "NCHW", "float16")


@pytest.mark.parametrize("kind", ["ROIAlign", "BilinearResize2D", "sum", "bilinear"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_are_computed_in_float32(kind, dtype):
    given = case(kind, 1)
    given = given._replace(inputs=[numbers(stored(x, dtype)) for x in given.inputs])
    inputs = [ndarray(x, dtype) for x in given.inputs]
    mx.autograd.mark_variables(inputs, [ndarray(x, dtype) for x in given.inputs])
    with mx.autograd.record():
        y = function(mx.nd, given.op)(*inputs, **given.params)
    y.backward(ndarray(sample(y.shape), dtype))
    assert y.dtype == inputs[0].dtype
    assert_same((y, [x.grad for x in inputs]), run(given), given, "NCHW", dtype)


@EACH_KIND
@EACH_LAYOUT
def test_no_thread_count_changes_a_bit(kind, layout):
    given, results = case(kind, 2), []
    given = given._replace(inputs=[given.inputs[0] / 3, *given.inputs[1:]])
    for threads in (1, 2, 5):
        with team_of(threads):
            output, gradients = fenced(given, layout, at_end=True)
        results.append([array.tobytes() for array in (output, *gradients)])
    assert results[0] == results[1] == results[2]


@EACH_KIND
@EACH_LAYOUT
@pytest.mark.parametrize("requests", [("add", "null"), ("null", "add"), ("write", "add")], ids=str)
def test_every_grad_req_in_a_bound_graph(stock, kind, layout, requests):
    given, (output, gradients) = case(kind, 0), stock[kind, 0, "float32"]
    inputs = list(map(mx.nd.array, given.arranged(given.inputs, layout)))
    totals, requests = list(map(mx.nd.ones_like, inputs)), (requests * 2)[: len(inputs)]
    executor = symbol_of(given, layout).bind(mx.cpu(), inputs, totals, list(requests))
    assert_close(executor.forward(is_train=True)[0], in_layout(output, layout))
    executor.backward(mx.nd.array(in_layout(sample(output.shape), layout)))
    for total, gradient, request in zip(
        totals, given.arranged(gradients, layout), requests, strict=True
    ):
        assert_close(total, gradient * (request != "null") + (request != "write"))


def test_stock_loads_a_channels_first_graph_and_mxpool_loads_stocks(tmp_path):
    graphs = [symbol_of(case(kind, 0), "NCHW") for kind in KINDS]
    there_and_back = (mxpool.to_channels_first(mxpool.to_channels_last(each)) for each in graphs)
    (path := tmp_path / "graphs.json").write_text(
        json.dumps([each.tojson() for each in (*graphs, *there_and_back)])
    )
    source = """
        import json, sys, mxnet as mx
        print(json.dumps([mx.sym.load_json(x).tojson() for x in json.load(open(sys.argv[1]))]))
    """
    for graph, saved in zip(graphs, json.loads(script(source, path)), strict=False):
        assert saved == graph.tojson() == mx.sym.load_json(saved).tojson()


@pytest.mark.parametrize("kind", LINEAR)
def test_the_second_order_gradient_of_a_linear_operator(kind):
    """With L = sum(sin(y)), the gradient of ``<dL/dx, x0>`` at x0 is that of y times -sin(y) y."""
    given = case(kind, 3)
    inputs = [mx.nd.array(x, dtype="float64") for x in given.inputs]
    for array in inputs:
        array.attach_grad()
    with mx.autograd.record():
        y = function(mx.nd, given.op)(*inputs, **given.params)
        gradients = mx.autograd.grad(y.sin(), inputs, create_graph=True)
        total = sum((dx * x.detach()).sum() for dx, x in zip(gradients, inputs, strict=True))
    (actual,) = mx.autograd.grad(total, inputs[:1], retain_graph=True)
    assert_close(actual, mx.autograd.grad(y, inputs[:1], -y.sin() * y)[0], "float64")


@pytest.mark.parametrize("kind", ["ROIPooling", "bilinear"])
def test_any_other_second_order_gradient_is_refused(kind):
    given = case(kind, 0)
    x, other = map(mx.nd.array, given.inputs)
    x.attach_grad()
    with mx.autograd.record():
        y = function(mx.nd, given.op)(x, other, **given.params)
        (dx,) = mx.autograd.grad(y.sin(), [x], create_graph=True)
    with pytest.raises(mx.MXNetError, match="no second-order gradient"):
        dx.backward()


@EACH_KIND
def test_sparse_and_onednn_inputs(stock, kind):
    given, (output, _) = case(kind, 4), stock[kind, 4, "float32"]
    x, *others = map(mx.nd.array, given.inputs)
    identity = mx.nd.eye(channels := x.shape[1]).reshape(channels, channels, 1, 1)
    blocked = mx.nd.Convolution(x, identity, kernel=(1, 1), num_filter=channels, no_bias=True)
    for data in (x.tostype("row_sparse"), blocked):
        assert_close(function(mx.nd, given.op)(data, *others, **given.params), output)


@EACH_KIND
def test_integers_and_other_ranks_and_layouts_are_refused(kind):
    given = case(kind, 0)
    operator, inputs = function(mx.nd, given.op), list(map(mx.nd.array, given.inputs))
    with pytest.raises(mx.MXNetError, match="dtype int32, but must be one of float16"):
        operator(*(x.astype("int32") for x in inputs), **given.params)
    with pytest.raises(mx.MXNetError, match="must have the 4 axes NHWC"):
        operator(inputs[0][0], *inputs[1:], **given.params, layout="NHWC")
    with pytest.raises(mx.MXNetError, match="layout is 'NCW', but must be one of NCHW, NHWC"):
        operator(*inputs, **given.params, layout="NCW")


def test_a_tape_from_before_the_import_is_refused():
    source = """
        import mxnet as mx
        x = mx.nd.ones((1, 2, 4, 4))
        x.attach_grad()
        with mx.autograd.record():
            y = mx.nd.ROIPooling(x, mx.nd.zeros((1, 5)), (2, 2), 1)
        import mxpool
        y.backward()
    """
    assert "ROIPooling was recorded before `import mxpool`" in script(source, status=1)


@EACH_KIND
@EACH_LAYOUT
def test_numpy_functions(stock, kind, layout):
    names = {"ROIPooling": "roi_pool", "ROIAlign": "roi_align", "PSROIPooling": "ps_roi_pool"}
    name = {**names, "BilinearResize2D": "bilinear_resize"}.get(kind, "upsample")
    given, (output, gradients) = case(kind, 5), stock[kind, 5, "float32"]
    inputs = list(map(np.float32, given.arranged(given.inputs, layout)))
    y, backward = getattr(mxpool.ops, f"{name}_vjp")(*inputs, **given.params, layout=layout)
    assert_close(y, in_layout(output, layout))
    np.testing.assert_array_equal(
        y, getattr(mxpool.ops, name)(*inputs, **given.params, layout=layout)
    )
    actual = backward(in_layout(sample(output.shape), layout))
    actual = actual if name == "upsample" else [actual]
    for dx, gradient in zip(actual, given.arranged(gradients, layout), strict=False):
        assert_close(dx, gradient)
