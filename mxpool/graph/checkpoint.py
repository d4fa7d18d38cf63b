"""`mxpool convert`: the rewrite, from files to files."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from .errors import GraphError
from .files import read_graph, read_shapes
from .ir import Graph
from .layout.inputs import input_names
from .layout.options import Goal
from .layout.report import LayoutReport, report
from .layout.rewrite import Variables, rewrite
from .weight_shapes import check_shapes


def destinations(graph: Path, params: Path | None, prefix: str) -> list[Path]:
    """Where the graph goes, and the parameters if there are any. They keep their epoch."""
    sources = [graph, params] if params else [graph]
    if prefix.endswith(os.sep) or os.path.isdir(prefix):
        paths = [Path(prefix, source.name) for source in sources]
    else:
        epoch = re.search(r"-(\d{4,})\.params$", str(params))
        names = ["symbol.json", f"{epoch[1] if epoch else '0000'}.params"]
        paths = [Path(f"{prefix}-{name}") for name in names[: len(sources)]]
    for path in paths:
        if path.is_dir():
            raise GraphError(f"{path} is a directory; choose another -o")
        if path.exists() and any(map(path.samefile, sources)):
            raise GraphError(f"writing {path} would overwrite an input; choose another -o")
    return paths


def _variables(symbol: Any, params: Path) -> Variables:
    graph, shapes = Graph.of(symbol, merge_variables=True), read_shapes(params)
    try:
        check_shapes(graph, shapes)
    except GraphError as error:
        raise GraphError(f"{params} does not fit the graph: {error}") from None
    inputs = [name for name in input_names(graph) if name not in shapes]
    missing = [n.name for n in graph.variables if n.name not in inputs and n.name not in shapes]
    if not missing:
        return Variables(inputs, shapes)
    if any(node.name in shapes for node in graph.variables):
        warnings.warn(f"{params} has no value for {', '.join(missing[:5])}", stacklevel=2)
    elif any("." in name or not name.count("_") for name in shapes):
        warnings.warn(
            f"{params} names parameters by their place in a block, as save_parameters does, so it "
            "is for load_parameters on that block in either layout, and not for the graph",
            stacklevel=2,
        )
    else:
        raise GraphError(f"{params} has none of the graph's parameters, such as {missing[0]}")
    return Variables(inputs, shapes)


def convert(
    graph: Path, params: Path | None, prefix: str, goal: Goal
) -> tuple[list[Path], LayoutReport]:
    """The files that were written, and what is in them. Each appears whole or not at all."""
    symbol = read_graph(graph)
    variables = _variables(symbol, params) if params else Variables()
    paths = destinations(graph, params, prefix)
    converted = rewrite(symbol, goal, variables).symbol
    summary = report(converted, variables)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mxpool-", dir=paths[0].parent) as folder:
        drafts = [Path(folder, str(number)) for number in range(len(paths))]
        drafts[0].write_text(converted.tojson(remove_amp_cast=False), encoding="utf-8")
        if params:
            shutil.copyfile(params, drafts[1])  # the rewrite changes no parameter
        for draft in drafts:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        # The graph comes last, so whoever finds it finds the parameters too.
        for draft, path in zip(drafts[::-1], paths[::-1], strict=True):
            draft.replace(path)
    return paths, summary
