"""Classifies a photo with ResNet-18, channels-last.

    pip install ".[cpu,examples]"
    python examples/classify.py [photo]

The weights are timm's resnet18.a1_in1k (47 MB), which are downloaded from Hugging Face once. They
fit Gluon's resnet18_v1 tensor for tensor. The default photo is scikit-image's cat.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import mxnet as mx
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

import mxpool

WEIGHTS, LABELS = "timm/resnet18.a1_in1k", "microsoft/resnet-50"  # the second for its class names
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

#: From timm's names to Gluon's, in turn.
RENAMES = [
    (r"^conv1", "features.0"),
    (r"^bn1", "features.1"),
    (r"^fc", "output"),
    (r"(bn\d|downsample\.1|^features\.1)\.weight", r"\1.gamma"),
    (r"(bn\d|downsample\.1|^features\.1)\.bias", r"\1.beta"),
    (r"^layer(\d)", lambda match: f"features.{int(match[1]) + 3}"),
    ("conv1", "body.0"),
    ("bn1", "body.1"),
    ("conv2", "body.3"),
    ("bn2", "body.4"),
]


def load_network() -> mx.gluon.HybridBlock:
    weights = {}
    for name, value in load_file(hf_hub_download(WEIGHTS, "model.safetensors")).items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            weights[name] = mx.nd.array(value)
    net = mxpool.gluon.model_zoo.get_model("resnet18_v1", channels_last=True)
    with tempfile.NamedTemporaryFile() as file:  # an ordinary checkpoint, which stock loads too
        mx.nd.save(file.name, weights)
        net.load_parameters(file.name)
    net.hybridize()
    return net


def prepare(photo: Image.Image) -> mx.nd.NDArray:
    """A batch of one. A decoded photo has its channels last already."""
    photo = ImageOps.exif_transpose(photo).convert("RGB")
    square = ImageOps.fit(photo, (256, 256), Image.Resampling.BILINEAR)
    pixels = np.asarray(ImageOps.crop(square, 16)) / 255  # ImageNet's usual 224 from 256
    return mx.nd.array((pixels[None] - MEAN) / DEVIATION)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a photo with ResNet-18, channels-last.")
    parser.add_argument("photo", nargs="?", help="an image file (default: a cat)")
    path = parser.parse_args().photo
    try:
        batch = prepare(Image.open(path) if path else Image.fromarray(data.chelsea()))
    except OSError as error:
        parser.error(str(error))
    probabilities = load_network()(batch).softmax()[0].asnumpy()
    labels = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_bytes())["id2label"]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:.3f}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
