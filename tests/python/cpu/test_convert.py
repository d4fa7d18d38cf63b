"""`mxpool convert`, and the files that it reads and writes."""

import json
import os
import shutil
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from damage import STORED
from models import assert_near, assert_same_symbol, last, noise, randomize, values_for
from mxnet.gluon import nn
from processes import python, script

from mxpool import cli
from mxpool.graph import GraphError, files

X = noise((2, 3, 6, 8))
MODEL = ("model-symbol.json", "model-0007.params")


@pytest.fixture
def convert(monkeypatch, capsys, tmp_path):
    """Runs the command in a fresh folder, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, to="channels_last", output="out"):
        monkeypatch.setattr(
            sys, "argv", ["mxpool", "convert", *map(str, arguments), "--to", to, "-o", output]
        )
        cli.main()
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def net(convert):
    """A stock model that has been exported as MODEL."""
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(4, 3), nn.BatchNorm(), nn.MaxPool2D(), nn.Dense(5))
    randomize(net, mx.nd.array(X)).hybridize()
    net(mx.nd.array(X))
    net.export("model", epoch=7)
    return net


def predict(prefix, x, epoch=7):
    model = nn.SymbolBlock.imports(f"{prefix}-symbol.json", "data", f"{prefix}-{epoch:04}.params")
    return model(mx.nd.array(x))


def test_there_and_back_to_stock(net, convert):
    output = python("-m", "mxpool", "convert", *MODEL, "--to", "channels_last", "-o", "out")
    assert "input data: NHWC" in output and output.endswith("wrote out-0007.params\n")
    assert_near(predict("out", last(X)), net(mx.nd.array(X)))
    convert("out-symbol.json", "out-0007.params", to="channels_first", output="back")
    assert Path("back-0007.params").read_bytes() == Path(MODEL[1]).read_bytes()
    source = """
        import sys, mxnet as mx
        from models import noise
        for prefix in ("out", "back"):
            try:
                graph, *params = mx.model.load_checkpoint(prefix, 7)
            except mx.MXNetError as error:
                print("weight_layout" in str(error))
        module = mx.mod.Module(graph, label_names=None)
        module.bind([("data", (2, 3, 6, 8))], for_training=False)
        module.set_params(*params)
        mx.nd.save("served", module.predict(mx.nd.array(noise((2, 3, 6, 8)))))
        print("mxpool" in sys.modules)
    """
    assert script(source) == "True\nFalse\n"  # stock refuses the one, and serves the other
    assert_near(mx.nd.load("served")[0], net(mx.nd.array(X)))


def test_layout_options(net, convert):
    for option in ("channels_first", "data=NCHW"):
        assert "input data: NCHW" in convert(*MODEL, "--input-layout", option)
        assert_near(predict("out", X), net(mx.nd.array(X)))


def test_parameters_without_prefixes(net, convert):
    net.collect_params().save("plain.params")
    assert "warning" not in convert(MODEL[0], "plain.params")
    assert_near(predict("out", last(X), epoch=0), net(mx.nd.array(X)))


def test_parameters_from_save_parameters(net, convert):
    net.save_parameters("block.params")
    assert "is for load_parameters" in convert(MODEL[0], "block.params")
    assert Path("out-0000.params").read_bytes() == Path("block.params").read_bytes()


def test_parameters_saved_with_numpy_shapes(net, convert):
    arrays = {name: array.asnumpy() for name, array in mx.nd.load(MODEL[1]).items()}
    with mx.util.np_shape(True), mx.util.np_array(True):
        mx.npx.save("numpy.params", {name: mx.np.array(array) for name, array in arrays.items()})
    assert "warning" not in convert(MODEL[0], "numpy.params")


def test_the_file_says_which_variables_are_parameters(convert):
    graph = mx.sym.Pooling(mx.sym.var("data") + mx.sym.var("offsets"), kernel=(2, 2))
    mx.model.save_checkpoint("model", 7, graph, {"offsets": mx.nd.array(X[::-1])}, {})
    convert(*MODEL)
    assert_near(predict("out", last(X)), last(predict("model", X).asnumpy()))


def test_a_graph_from_mxnet_0_8_under_python_2(convert):
    convert(STORED / "mxnet-0.8-symbol.json")
    original, converted = map(mx.sym.load, (f"{STORED}/mxnet-0.8-symbol.json", "out-symbol.json"))
    assert converted.attr_dict()["conv_weight"]["__lr_mult__"] == "0.5"
    assert converted.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert_same_symbol(original, converted, {"data": X.shape})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_graph_that_an_editor_has_saved(net, convert, encoding):
    text = Path(MODEL[0]).read_text().replace("net_pool0", "net_füße")
    Path(MODEL[0]).write_text(text, encoding, newline="\r\n")
    assert "after net_füße_fwd" in convert(*MODEL)
    assert_near(predict("out", last(X)), net(mx.nd.array(X)))


def test_into_a_directory(net, convert):
    convert(*MODEL, output="new/folder/")
    assert sorted(os.listdir("new/folder")) == sorted(MODEL)
    assert os.stat(f"new/folder/{MODEL[0]}").st_mode == os.stat(MODEL[0]).st_mode


@pytest.mark.parametrize("output", ["model", ".", "./folder/../model", "soft", "hard"])
def test_it_never_overwrites_its_input(net, convert, output):
    os.mkdir("folder")
    os.symlink(MODEL[0], "soft-symbol.json")
    os.link(MODEL[1], "hard-0007.params")
    before = [Path(name).read_bytes() for name in MODEL]
    with pytest.raises(SystemExit, match="would overwrite an input"):
        convert(*MODEL, output=output)
    assert [Path(name).read_bytes() for name in MODEL] == before


def test_a_full_disk_leaves_earlier_output_whole(net, convert, monkeypatch):
    def copy_half(source, destination):
        Path(destination).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    convert(*MODEL)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(shutil, "copyfile", copy_half)
    with pytest.raises(SystemExit, match="No space left"):
        convert(*MODEL, to="channels_first")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("nodes"), "it has no list of nodes"),
        (lambda saved: saved["nodes"][0].pop("name"), 'Missing field "name"'),
        (
            lambda saved: saved["nodes"][3]["attrs"].update(pad="x"),
            "Convolution 'net_conv0_fwd'.*pad",
        ),
        (lambda saved: saved["heads"].append([99, 0, 0]), r"heads refers to \[99, 0, 0\]"),
        (lambda saved: saved["nodes"][3]["inputs"].append([3, 0]), "not one of the nodes before"),
        (lambda saved: saved["nodes"][8]["inputs"].pop(), "has 4 inputs, but takes 5"),
        (lambda saved: saved["nodes"][9].update(inputs=[[8, 5, 0]]), "has no output 5"),
        (lambda saved: saved["nodes"][3].update(op="Convolve"), "Convolve"),
        (lambda saved: saved["nodes"][9]["attrs"].update(kernel="big"), "kernel"),
    ],
)
def test_a_damaged_graph(net, convert, damage, message):
    saved = json.loads(Path(MODEL[0]).read_text())
    damage(saved)
    Path(MODEL[0]).write_text(json.dumps(saved))
    with pytest.raises(SystemExit, match=f"^mxpool: {MODEL[0]} is not an MXNet graph: .*{message}"):
        convert(*MODEL)
    assert sorted(os.listdir()) == sorted(MODEL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.json"], "No such file or directory: 'nowhere.json'"),
        ([MODEL[0], "nowhere.params"], "No such file or directory: 'nowhere.params'"),
        (MODEL[::-1], "is not an MXNet graph: it is not JSON"),
        ([MODEL[0], MODEL[0]], "is not an MXNet parameter file"),
        ([MODEL[0], "cut.params"], "cut.params is not an MXNet parameter file, or is damaged"),
        ([MODEL[0], "list.params"], "its arrays have no names"),
        ([MODEL[0], "other.params"], "has none of the graph's parameters"),
        ([*MODEL, "--input-layout", "HWC"], "input_layout is 'HWC'"),
    ],
)
def test_wrong_arguments(net, convert, arguments, message):
    Path("cut.params").write_bytes(Path(MODEL[1]).read_bytes()[:300])
    mx.nd.save("list.params", [mx.nd.ones(1)])
    mx.nd.save("other.params", {"arg:other_weight": mx.nd.ones(1)})
    with pytest.raises(SystemExit, match=message):
        convert(*arguments)


@pytest.mark.parametrize(
    ("name", "shape", "needed"),
    [
        ("first_weight", (4, 3, 3, 5), r"Convolution 'first' needs \(4, any, 3, 3\)"),
        ("first_bias", (5,), r"Convolution 'first' needs \(4\)"),
        ("norm_moving_var", (5,), r"BatchNorm 'norm' needs \(4\)"),
        ("slope_gamma", (3,), r"LeakyReLU 'slope' needs \(4\)"),
        ("up_weight", (4, 3, 2, 2), r"Deconvolution 'up' needs \(8, 3, 2, 2\)"),
        ("dense_weight", (5,), r"FullyConnected 'dense' needs \(5, any\)"),
        ("offset_bias", (1, 4), r"the graph needs \(any, 5\)"),
    ],
)
def test_a_parameter_of_the_wrong_shape(convert, name, shape, needed):
    F = mx.sym
    x = F.Convolution(F.var("data"), kernel=(3, 3), num_filter=4, name="first")
    x = F.LeakyReLU(F.BatchNorm(x, name="norm"), act_type="prelu", name="slope")
    x = F.Pooling(F.concat(x, F.relu(x)), kernel=(2, 2))
    x = F.Deconvolution(x, kernel=(2, 2), num_filter=6, num_group=2, name="up")
    graph = F.FullyConnected(x, num_hidden=5, name="dense") + F.var("offset_bias", shape=(0, 5))
    arrays = {k: mx.nd.array(v) for k, v in values_for(graph, data=X.shape).items() if k != "data"}
    mx.model.save_checkpoint("model", 7, graph, arrays, {})
    assert "warning" not in convert(*MODEL, output="right")
    mx.model.save_checkpoint("model", 7, graph, arrays | {name: mx.nd.ones(shape)}, {})
    with pytest.raises(SystemExit, match=f"does not fit the graph: {name} has shape .*{needed}"):
        convert(*MODEL)
    assert not Path("out-symbol.json").exists()


@pytest.mark.parametrize("op", ["_backward_BatchNorm_v1", "_sg_mkldnn_fully_connected"])
def test_operators_that_would_crash_alone_are_refused(op):
    saved = mx.sym.relu(mx.sym.var("data"), name="y").tojson().replace('"relu"', f'"{op}"')
    with pytest.raises(GraphError, match=f"node 1 is {op}"):
        files.parse_graph(saved.encode())


def test_random_damage():
    """`python tests/python/common/damage.py ROUNDS SEED` runs more."""
    assert 100 < int(python(Path(STORED).with_name("damage.py"), 800, 0)) < 700


def test_the_stored_format():
    """An export of mxpool 0.2 with every new attribute. Later versions must read it as it is."""
    arrays = np.load(STORED / "channels-last.npz")
    outputs = predict(f"{STORED}/channels-last", arrays["data"], epoch=0)
    for number, output in enumerate(outputs):
        assert_near(output, arrays[f"output{number}"])
    text = (STORED / "channels-last-symbol.json").read_text()
    new = ("weight_layout", "output_size", "dilate", "pad_end", "divisor", "return_indices")
    assert all(f'"{word}"' in text for word in (*new, "same_upper", "same_lower", "ceil", "NWC"))
