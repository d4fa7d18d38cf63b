"""The rows of docs/porting.md, and the input that they are run on."""

import re
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parents[3] / "docs/porting.md"
RECORDED = Path(__file__).with_name("porting.json")
X = np.random.RandomState(0).permutation(112).reshape(1, 2, 7, 8).astype(np.float32) / 8 - 7


def rows(framework):
    """(Their expression, ours)."""
    section = PAGE.read_text().split(f"\n## {framework}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(.+)` \| `(.+)` \|$", section, re.MULTILINE)


def input_for(framework):
    return np.ascontiguousarray(X.transpose(0, 2, 3, 1)) if framework == "Keras" else X


def record(framework):
    """Run in an environment that has the framework: ``python porting.py PyTorch`` or ``Keras``."""
    import json

    x = input_for(framework)
    if framework == "PyTorch":
        import torch as package

        names = {**vars(package.nn.functional), "x": package.from_numpy(x)}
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
