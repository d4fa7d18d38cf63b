"""`mxpool warm`: compiles the kernels that models need, so that their first calls do not."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
from tqdm import tqdm

from .acceleration import accelerate
from .core.layout import Shape
from .graph import GraphError
from .graph.errors import REFUSALS, cause_of
from .graph.files import read_graph
from .graph.ir import Graph
from .graph.layout.inputs import input_names
from .jit import cache, compiler
from .ops.optimizer.params import STATES, Settings

#: Between them they have the kinds of layer of all the zoo's models.
USUAL = (
    *("alexnet", "densenet121", "inceptionv3", "mobilenet1.0", "mobilenetv2_1.0"),
    *("resnet18_v2", "resnet50_v1", "squeezenet1.1", "vgg11_bn"),
)
#: A convolution's method, and so its kernels, can depend on the size. A model takes some of these.
_SIZES = ((1, 32), (1, 64), (1, 112), (1, 224), (4, 224), (1, 299), (1, 512))


def _symbol(model: str) -> Any:
    if model.endswith(".json") or Path(model).is_file():
        return read_graph(Path(model))
    try:
        return mx.gluon.model_zoo.vision.get_model(model)(mx.sym.var("data"))
    except ValueError:
        raise GraphError(f"{model} is neither a -symbol.json file nor a zoo model") from None


def _plan(symbol: Any, shape: Shape, train: bool) -> None:
    """Binding plans each node, which compiles its kernels. Nothing has to run."""
    data, *_ = input_names(Graph.of(symbol))
    symbol.simple_bind(mx.cpu(), "write" if train else "null", **{data: shape})


def _plan_updates() -> None:
    settings = mx.nd.zeros((1, len(Settings._fields)))
    for rule, states in STATES.items():
        arrays = (mx.nd.zeros(1) for _ in ("grad", "weight", *states))
        mx.nd.contrib.UpdateWeights(settings, *arrays, rule=rule, num_weights=1)


def warm(models: Sequence[str], shapes: Sequence[Shape], train: bool, dtype: str | None) -> str:
    """Says what the cache now holds. With `shapes`, each must fit each model's first input."""
    accelerate(dtype=dtype or "float32")
    os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"  # or each graph would write over the progress bar
    symbols = {model: _symbol(model) for model in models or USUAL}
    usual = [shape for n, side in _SIZES for shape in ((n, 3, side, side), (n, side, side, 3))]
    cases = list(itertools.product(symbols, shapes or usual, {False, train}))
    unfitted = set(symbols)
    with warnings.catch_warnings(), tqdm(cases, unit="graph", disable=None, leave=False) as bar:
        warnings.simplefilter("ignore")
        for model, shape, trains in bar:
            bar.set_description(model)
            try:
                _plan(symbols[model], shape, trains)
                unfitted.discard(model)
            except (RuntimeError, *REFUSALS) as error:
                if shapes:
                    raise GraphError(f"{model} does not take {shape}: {cause_of(error)}") from None
    if unfitted:
        raise GraphError(f"give --shape, since no usual image fits {', '.join(sorted(unfitted))}")
    if train:
        _plan_updates()
    folders = " or ".join(map(str, cache.folders()))
    if not all(map(cache.load, compiler.used)):
        raise OSError(f"the kernels could not be written to {folders}; set NUMBA_CACHE_DIR")
    return f"{len(compiler.used)} kernels are ready in {folders}"
