"""int8 ResNet-18 with real weights, from the channels-first and from the channels-last model.

    pip install ".[cpu,examples]"
    python benchmarks/int8.py

Errors are against float32, on random crops of scikit-image's photos.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet.contrib.quantization import quantize_net_v2
from PIL import Image
from skimage import data

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from classify import load_network, prepare

PHOTOS = (
    data.astronaut,
    data.chelsea,
    data.coffee,
    data.rocket,
    lambda: data.stereo_motorcycle()[0],
)
BATCH = 32


def crops(count, seed):
    """Channels-last squares, of 70% to 100% of a photo's shorter side."""
    random, photos, found = np.random.default_rng(seed), [photo() for photo in PHOTOS], []
    for number in range(count):
        photo = photos[number % len(photos)]
        side = int(min(photo.shape[:2]) * random.uniform(0.7, 1))
        top, left = (random.integers(length - side + 1) for length in photo.shape[:2])
        found.append(prepare(Image.fromarray(photo[top : top + side, left : left + side])))
    return mx.nd.concat(*found, dim=0)


def models(calib_mode):
    """By name: a network, and the function that puts channels-last images in its layout."""
    last, first = load_network(), mx.gluon.model_zoo.vision.resnet18_v1()
    with tempfile.NamedTemporaryFile() as file:
        last.save_parameters(file.name)
        first.load_parameters(file.name)
    found = {"channels-last, float32": (last, lambda x: x)}
    for layout, net, arrange in (
        ("channels-first", first, lambda x: x.transpose((0, 3, 1, 2))),
        ("channels-last", last, lambda x: x),
    ):
        batches = mx.io.NDArrayIter(arrange(crops(BATCH, seed=0)), batch_size=BATCH)
        int8 = quantize_net_v2(net, calib_data=batches, calib_mode=calib_mode)
        found[f"{layout}, int8"] = int8, arrange
    for net, _ in found.values():
        net.hybridize(static_alloc=True, static_shape=True)
    return found


def milliseconds(networks, images, turns):
    """The best of each. They take turns, so that a busy moment counts against none."""
    inputs = {name: arrange(images) for name, (_, arrange) in networks.items()}
    best = dict.fromkeys(networks, np.inf)
    for _ in range(turns):
        for name, (net, _) in networks.items():
            mx.nd.waitall()
            start = time.perf_counter()
            net(inputs[name]).wait_to_read()
            best[name] = min(best[name], (time.perf_counter() - start) * 1e3)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calib-mode", choices=["naive", "entropy", "none"], default="naive")
    parser.add_argument("--batches", type=int, default=10, help=f"of {BATCH} crops (default: 10)")
    arguments = parser.parse_args()
    networks, images = models(arguments.calib_mode), crops(arguments.batches * BATCH, seed=1)
    batches = [images[start : start + BATCH] for start in range(0, len(images), BATCH)]
    logits = {
        name: np.concatenate([net(arrange(batch)).asnumpy() for batch in batches])
        for name, (net, arrange) in networks.items()
    }
    expected = logits["channels-last, float32"]
    times = milliseconds(networks, batches[0], 20), milliseconds(networks, images[:1], 100)
    print(f"{'':24}{'top-1 agrees':>14}{'error':>8}{f'batch {BATCH}':>11}{'batch 1':>11}")
    for name, actual in logits.items():
        agreement = np.mean(actual.argmax(1) == expected.argmax(1))
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        print(f"{name:24}{agreement:14.1%}{error:8.2%}", *(f"{t[name]:7.2f} ms" for t in times))


if __name__ == "__main__":
    main()
