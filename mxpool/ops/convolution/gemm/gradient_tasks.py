"""How the product of a weights' gradient is laid out and cut into tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from mxpool.core.dtypes import DTYPES
from mxpool.core.layout import ceil_div, strides_of
from mxpool.core.routine import Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target
from mxpool.jit.threads import thread_count
from mxpool.jit.vector import round_up
from mxpool.ops.elementwise.sums import clear

from ..layer import Layer, Window
from ..packing import Packing
from ..zones import Stretch
from .weight_gradient import (
    TERMS,
    Arguments,
    Factor,
    KernelKey,
    Rectangle,
    correlator,
    height,
    plane,
)

#: The most rows and columns of a share, so that its chunk stays in the second cache.
_SHARE = 512
#: How many times as large as the copies of the result the data must be, for more than are needed.
_DATA_PER_COPY = 16
#: With fewer channels, as in an image, a register block takes those of a row of taps.
_THIN = 8
_MOST_ZONES = 8


def merges_taps(layer: Layer) -> bool:
    """Then each zone of columns has copies of its own."""
    weights, across = layer.weights, layer.windows[1]
    is_thin = weights.channels < _THIN and 1 < across.taps <= _SHARE // weights.channels
    adjacent = weights.groups == across.dilation == 1
    return is_thin and adjacent and len(layer.axes[1].stretches) <= _MOST_ZONES


def fills_blocks(layer: Layer) -> bool:
    weights = layer.weights
    is_wide = min(weights.channels, weights.filters) >= _THIN
    return is_wide or weights.taps == 1 or merges_taps(layer)


def _by_tap(window: Window, length: int, outputs: int) -> Iterator[Stretch]:
    """The outputs that have each tap."""
    for tap in range(window.taps):
        shift = tap * window.dilation - window.pad
        first, end = (
            min(max(ceil_div(edge - shift, window.stride), 0), outputs) for edge in (0, length)
        )
        yield Stretch(first, end - first, tap, 1, first * window.stride + shift)


def _waste(rows: int, columns: int) -> int:
    """Relative times. A register block of one vector has a load for each multiplication."""
    return round_up(rows, height()) * max(round_up(columns, lanes()), lanes() * 4 // 3)


def correlate(routine: Routine, layer: Layer, x: Array, dy: Array, d_weight: Array) -> None:
    w, (down, across), merges = layer.weights, layer.windows, merges_taps(layer)
    rows, columns = map(list, map(_by_tap, layer.windows, layer.source[1:3], layer.result[1:3]))
    if merges:
        columns = [each for each in layer.axes[1].stretches if each.taps] or columns[:1]
    # The result's columns are channels, unless filters fill the vectors better.
    x_first = merges or _waste(w.channels, w.filters) < 0.95 * _waste(w.filters, w.channels)
    packing, order = Packing(w if x_first else w.swapped), 1 if x_first else -1
    stored, taps = packing.weights, across.taps if merges else 1
    lengths, zones = (stored.channels * taps, stored.filters), len(columns) if merges else 1
    microseconds = packing.nbytes / target().vector_bytes * layer.positions / team.VECTOR_OPS_PER_US
    shares, parts = _cut(layer, lengths, w.taps // taps, packing.nbytes * zones, microseconds)

    if in_place := parts == stored.filter_step == 1 and w.dtype.itemsize == 4 and not merges:
        result, tap_step = d_weight, w.tap_step
        steps = [0, w.group_step, stored.channel_step, lanes()]
    else:
        result, tap_step = routine.allocate(parts * zones * packing.nbytes), packing.tap_bytes // 4
        steps = [zones * packing.nbytes // 4, packing.set_bytes // 4, lanes(), packing.panel // 4]
    if merges:
        clear(routine, result, parts * steps[0], DTYPES["float32"])

    in_x, in_dy = strides_of(layer.source), strides_of(layer.result)
    rectangles = []
    for a, (zone, b) in itertools.product(rows, enumerate(columns)):
        starts = a.source * in_x[1] + b.source * in_x[2], a.output * in_dy[1] + b.output * in_dy[2]
        left, right = starts[::order]
        sides = max(a.outputs, 1), max(b.outputs, 1), layer.source[0] * a.outputs * b.outputs
        place = (a.tap * across.taps + b.tap) * tap_step + zone % zones * packing.nbytes // 4
        rectangles.append(Rectangle(*sides, left, right, place, (taps - b.taps) * w.channels))
    strides = ((in_x[0], in_x[1] * down.stride, in_x[2] * across.stride), in_dy[:3])[::order]
    factors = [Factor(*each, *step) for *each, step in zip(lengths, shares, strides, strict=True)]
    planes = sum(ceil_div(ceil_div(each.length, lanes()), each.shares) for each in factors)
    args = Arguments(parts, w.groups, len(rectangles), planes * plane(), *steps)
    tasks = parts * w.groups * len(rectangles) * math.prod(shares)
    tables = {"operands": np.array(factors), "rectangles": np.array(rectangles)}
    launch = team.launch(
        native(correlator, KernelKey(layer.dtype)), tasks, microseconds, args, **tables
    )
    scratch = routine.allocate(4 * args.thread_lanes * thread_count())
    routine.run(launch, *(x, dy)[::order], result, scratch)
    if not in_place:
        packing.unpack(routine, result, parts * zones, d_weight)


def _cut(
    layer: Layer, lengths: tuple[int, int], products: int, nbytes: int, microseconds: float
) -> tuple[list[int], int]:
    """The shares of each operand, and the parts of the positions.

    Each group has this many products, and each part that many bytes of results. The threads share
    out whichever is the larger, the positions or the weights.
    """
    shares, each = [ceil_div(length, _SHARE) for length in lengths], layer.weights.groups * products
    threads = min(thread_count(), team.threads_for(microseconds))
    plenty, longer = 8 * threads, int(lengths[1] > lengths[0] or merges_taps(layer))
    is_deep = nbytes * threads > layer.traffic * products / 2
    while (tasks := each * math.prod(shares)) % threads and tasks < plenty and is_deep:
        if shares[longer] == ceil_div(lengths[longer], lanes()):
            break
        shares[longer] += 1
    needed = threads // math.gcd(tasks, threads) if tasks < plenty else 1
    affordable = min(layer.traffic // (_DATA_PER_COPY * nbytes), ceil_div(plenty, tasks))
    parts = max(affordable // needed, 1) * needed if threads > 1 else 1
    return shares, min(parts, ceil_div(layer.positions, TERMS))
