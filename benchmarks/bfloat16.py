"""How far bfloat16 moves the predictions of ResNets with real weights, in mxpool and in OpenVINO.

    pip install ".[cpu,examples,onnx]"
    python benchmarks/bfloat16.py --peers .venv-peers/bin/python

Errors are against float32, on random crops of scikit-image's photos.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import mxnet as mx
import numpy as np
from huggingface_hub import hf_hub_download
from int8 import BATCH, crops
from safetensors.numpy import load_file

import mxpool

MODELS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
OPENVINO = """
import sys, numpy, openvino
model = openvino.Core().compile_model("net.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
numpy.save("logits", numpy.concatenate([model(x)[0] for x in numpy.load("batches.npy")]))
"""


def resnet(weights):
    """timm's network, with its names for the variables."""

    def variables(layer, *kinds):
        return [mx.sym.var(f"{layer}.{kind}") for kind in kinds]

    def layer(x, convolution, norm, stride=1):
        filters, _, side, _ = weights[f"{convolution}.weight"].shape
        window = {"kernel": (side, side), "stride": (stride, stride), "pad": (side // 2,) * 2}
        weight = variables(convolution, "weight")
        x = mx.sym.Convolution(x, *weight, num_filter=filters, no_bias=True, **window)
        statistics = variables(norm, "weight", "bias", "running_mean", "running_var")
        return mx.sym.BatchNorm(x, *statistics, eps=1e-5, fix_gamma=False)

    x = layer(mx.sym.var("data"), "conv1", "bn1", stride=2).relu()
    x = mx.sym.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        depth = 2 + (f"{block}.conv3.weight" in weights)
        y, stride = x, 2 if block.endswith("0") and block != "layer1.0" else 1
        for n in range(1, depth + 1):  # the first 3x3 layer has the stride
            y = layer(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1)
            y = y.relu() if n < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (y + x).relu()
    x = mx.sym.Pooling(x, kernel=(1, 1), global_pool=True, pool_type="avg").flatten()
    return mx.sym.FullyConnected(x, *variables("fc", "weight", "bias"), num_hidden=1000)


def in_mxnet(symbol, weights, batches):
    compiled, names = mx.nd.CachedOp(symbol), symbol.list_inputs()
    inputs = (weights | {"data": mx.nd.array(batch)} for batch in batches)
    return np.concatenate([compiled(*map(each.get, names)).asnumpy() for each in inputs])


def in_openvino(python, symbol, weights, batches):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mx.onnx.export_model(symbol, weights, [batches[0].shape], np.float32, f"{name}/net.onnx")
        np.save(folder / "batches", batches)
        subprocess.run([Path(python).absolute(), "-c", OPENVINO], cwd=folder, check=True)
        return np.load(folder / "logits.npy")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peers", help="a Python that has OpenVINO")
    parser.add_argument("--batches", type=int, default=10, help=f"of {BATCH} crops (default: 10)")
    arguments = parser.parse_args()
    images = crops(arguments.batches * BATCH, seed=1).transpose((0, 3, 1, 2)).asnumpy()
    batches = images.reshape(-1, BATCH, *images.shape[1:])
    print(f"{'':34}{'top-1 agrees':>14}{'error':>8}")
    for model in MODELS:
        stored = load_file(hf_hub_download(model, "model.safetensors"))
        weights = {name: mx.nd.array(value) for name, value in stored.items() if value.ndim}
        symbol = resnet(weights)
        expected = in_mxnet(symbol, weights, batches)
        lowered = mxpool.to_channels_last(symbol, input_layout="unchanged", dtype="bfloat16")
        logits = {"mxpool": in_mxnet(lowered, weights, batches)}
        if arguments.peers:
            logits["OpenVINO"] = in_openvino(arguments.peers, symbol, weights, batches)
        for engine, actual in logits.items():
            agreement = np.mean(actual.argmax(1) == expected.argmax(1))
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            print(f"{model:24}{engine:10}{agreement:14.1%}{error:8.2%}")


if __name__ == "__main__":
    main()
