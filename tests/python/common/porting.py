"""The rows of docs/porting.md, and the input that they are run on."""

import re
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parents[3] / "docs/porting.md"
RECORDED = Path(__file__).with_name("porting.json")
X = np.random.RandomState(0).permutation(112).reshape(1, 2, 7, 8).astype(np.float32) / 8 - 7
ROIS = np.float32([[0, 1, 0, 7, 5], [0, 2, 3, 4, 6]])


def rows(framework):
    """(Their expression, ours)."""
    section = PAGE.read_text().split(f"\n## {framework}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(.+)` \| `(.+)` \|$", section, re.MULTILINE)


def input_for(framework):
    return np.ascontiguousarray(X.transpose(0, 2, 3, 1)) if framework == "Keras" else X


def record(framework):
    """Run in an environment that has the framework: ``python porting.py FRAMEWORK``."""
    import json

    x = input_for(framework)
    if framework == "PyTorch":
        import torch as package

        names = {**vars(package.nn.functional), "x": package.from_numpy(x)}
    elif framework == "torchvision":
        import torch
        import torchvision as package

        names = {**vars(package.ops), "x": torch.from_numpy(x), "rois": torch.from_numpy(ROIS)}
    else:
        import keras as package

        names = {**vars(package.layers), "x": x}
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    outputs = {theirs: eval(theirs, names).numpy().tolist() for theirs, _ in rows(framework)}
    recorded[framework] = {"version": str(package.__version__), "outputs": outputs}
    RECORDED.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    import sys

    record(sys.argv[1])
