"""Which variables of a graph are inputs, and which of those are images.

That is read from how a variable is used, never from the lengths of its axes.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping
from enum import IntEnum

from mxpool.core.layout import LAYOUTS, Layout

from ..ir import Graph, Node, Ref
from . import axes as ax
from .builder import Builder
from .channel_rules import BatchNormRule, ConvolutionRule
from .image_rules import KEEPS_INPUT
from .table import rule_for

#: The endings by which MXNet's initializers know a parameter.
_PARAMETER = re.compile(r".*(weight|bias|gamma|beta|mean|var|avg|parameters)", re.DOTALL)


def input_names(graph: Graph) -> list[str]:
    """The variables that do not look like parameters, or else the first."""
    names = [node.name for node in graph.variables if not _is_parameter(node)]
    return names or [node.name for node in graph.variables[:1]]


def _is_parameter(variable: Node) -> bool:
    if re.fullmatch(r"data\d*", variable.name):  # an AttrScope may have given it a learning rate
        return False
    learns = variable.attrs.keys() & {"__init__", "__lr_mult__", "__wd_mult__"}
    return bool(learns or _PARAMETER.fullmatch(variable.name))


class Evidence(IntEnum):
    """What tells an input's layout, from the weakest to the strongest."""

    #: Models also normalize along other axes than the channels, such as frequency.
    NORMALIZATION = 0
    OTHER_IMAGE = 1
    IMAGE_OPERATOR = 2
    CONVOLUTION = 3


_KINDS: dict[type, Evidence] = {
    BatchNormRule: Evidence.NORMALIZATION,
    ConvolutionRule: Evidence.CONVOLUTION,
}


def image_layout(
    variable: Node,
    rank: int,
    is_main: bool,
    readers: Mapping[Node, list[tuple[Node, int]]],
    known: Builder | None,
    least: Evidence = Evidence.NORMALIZATION,
) -> Layout | None:
    """The layout that the graph takes a variable in, if it takes it as an image.

    Where its readers disagree, the strongest evidence decides, and then MXNet's default layout.
    """
    if declared := LAYOUTS.get(variable.attrs.get("__layout__", "")):
        return declared
    found = [
        pair for pair in _evidence(variable, rank, is_main, readers, known) if pair[0] >= least
    ]
    return max(found, key=lambda pair: (pair[0], not pair[1].channels_last))[1] if found else None


def _evidence(
    variable: Node,
    rank: int,
    is_main: bool,
    readers: Mapping[Node, list[tuple[Node, int]]],
    known: Builder | None,
) -> Iterator[tuple[Evidence, Layout]]:
    """Each image operator that a variable's axes reach, and each `known` image that they meet.

    A variable that is broadcast on the way may have fewer axes than the image. So then its `rank`
    must be the same, or if that is 0, it must be a main input.
    """
    queue: deque[tuple[Node, tuple[Node, ...], bool]] = deque([(variable, (), False)])
    seen = set()
    while queue:
        source, path, broadcast = queue.popleft()
        for node, slot in readers.get(source, ()):
            rule = rule_for(node)
            if not rule.shares_axes(node, slot) or KEEPS_INPUT in node.attrs:
                continue
            widened, onward = broadcast or rule.broadcasts, (*path, node)
            if widened and not (rank or is_main):
                continue
            any_rank = not rank or not (widened or any(rule_for(each).flattens for each in onward))
            if not (axes := rule.expects(node, rank)):
                kind, axes = Evidence.OTHER_IMAGE, known[Ref(node)].axes if known else ""
            else:
                kind = _KINDS.get(type(rule), Evidence.IMAGE_OPERATOR)
            if (any_rank or len(axes) == rank) and (layout := ax.layout_of(_before(onward, axes))):
                yield kind, layout
            # Paths that transpose the variable differently may meet, and each is followed.
            way = (node, widened, *(_before(onward, "01234"[:n]) for n in (3, 4, 5)))
            if kind < Evidence.IMAGE_OPERATOR and way not in seen:
                seen.add(way)
                queue.append((node, onward, widened))


def _before(path: tuple[Node, ...], axes: str) -> str:
    """The axes of a tensor that has `axes` once it has gone through these nodes."""
    for node in reversed(path):
        order = rule_for(node).reorders(node, len(axes))
        if order and sorted(order) != list(range(len(axes))):
            return ""
        axes = ax.permuted(axes, ax.inverse(order))
    return axes
