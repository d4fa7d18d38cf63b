"""The kernel that takes each pixel from another place in its image, for padding and cropping.

A row of the result is made of runs of a row of the data. The gradient reads the same tables the
other way, so it sums the runs of any number of rows, in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import Shape, ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.blocks import Block, for_each_vector
from mxpool.jit.compiler import native
from mxpool.jit.control import counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import Value

#: Stands for the source of a position that gets the constant.
NOWHERE = -1


class _Arguments(NamedTuple):
    rows: Any
    task_rows: Any
    # Of one image of the source and of the result: its rows, and the elements of a row.
    source_rows: Any
    source_width: Any
    result_rows: Any
    result_width: Any
    run_count: Any
    #: Whether a row starts as the constant even if it has a source.
    fills: Any
    # Tables. The sources of row r are ``sources[starts[r] : starts[r + 1]]``.
    starts: Any = 0
    sources: Any = 0
    #: For each run its start in the source's row, its start in the result's, and its length.
    runs: Any = 0
    reals: Any = (0.0,)


@dataclass(frozen=True)
class _KernelKey(Static):
    dtype: DType
    adds: bool

    def move(self, block: Block, source: Value, result: Value) -> None:
        value, name = block.load(source), self.dtype.name
        if self.adds:
            number = memory.ELEMENTS[self.dtype.accumulator]
            term, total = (
                memory.decode(each, name, number) for each in (value, block.load(result))
            )
            value = memory.encode(total + term, name)
        block.store(result, value)


@staged
def _run_task(key: _KernelKey, call: Value, task: Value) -> None:
    args, (data, output, *_) = unpack(_Arguments, call)
    starts, sources, runs = (
        table_of(call, each) for each in (args.starts, args.sources, args.runs)
    )
    element, width = memory.ELEMENTS[key.dtype.name], lanes(max(key.dtype.itemsize, 4))
    constant = memory.encode(args.reals[0].splat(width), key.dtype.name)
    with counting(task * args.task_rows, v.minimum((task + 1) * args.task_rows, args.rows)) as row:
        result = memory.address(output, element, row * args.result_width)
        first, stop = (
            memory.word(memory.advanced(starts, row % args.result_rows), n) for n in (0, 1)
        )
        with when((args.fills > 0) | (first == stop)):
            for_each_vector(args.result_width, width, lambda block: block.store(result, constant))
        with counting(first, stop) as index, counting(0, args.run_count) as run:
            source_row = row // args.result_rows * args.source_rows
            source_row += memory.load(memory.advanced(sources, index))
            start, to, length = (memory.word(memory.advanced(runs, run * 3), n) for n in range(3))
            read = memory.address(data, element, source_row * args.source_width, start)
            written = memory.address(result, element, to)
            for_each_vector(length, width, lambda block: key.move(block, read, written))


def remapper(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run_task(key, call, task)

    return kernel


class Remap:
    """`sources` has, for each spatial axis of the result, where each position comes from."""

    def __init__(
        self, shape: Shape, sources: Sequence[np.ndarray], dtype: DType, constant: float = 0
    ) -> None:
        self._batch, self._dtype, self._constant = shape[0], dtype, constant
        *outer, columns = sources
        rows = np.zeros(1, np.int64)
        for length, each in zip(shape[1:], outer, strict=False):
            missing = np.logical_or.outer(rows == NOWHERE, each == NOWHERE)
            rows = np.where(missing, NOWHERE, np.add.outer(rows * length, each)).ravel()
        #: Pairs of a row of the data and a row of the result.
        self._rows = rows[rows != NOWHERE], np.flatnonzero(rows != NOWHERE)
        places = np.flatnonzero(columns != NOWHERE)
        firsts = np.flatnonzero(np.diff(columns[places], prepend=-2) != 1)
        lengths = np.diff(firsts, append=len(places))
        self._runs = np.stack([columns[places[firsts]], places[firsts], lengths], 1) * shape[-1]
        self._has_gaps = len(places) < len(columns)
        self._data = math.prod(shape[1:-2]), shape[-2] * shape[-1]
        self._result = len(rows), len(columns) * shape[-1]

    def forward(self) -> Launch:
        return self._launch(adds=False)

    def backward(self) -> Launch:
        return self._launch(adds=True)

    def _launch(self, adds: bool) -> Launch:
        way = -1 if adds else 1
        source, result = (self._data, self._result)[::way]
        sources, targets = self._rows[::way]
        rows, row_bytes = self._batch * result[0], result[1] * self._dtype.itemsize
        task_rows = ceil_div(team.TASK_BYTES // 4, max(row_bytes, 1))
        counts, reals = (len(self._runs), adds or self._has_gaps), [0 if adds else self._constant]
        return team.launch(
            native(remapper, _KernelKey(self._dtype, adds)),
            ceil_div(rows, task_rows),
            2 * rows * row_bytes / team.BYTES_PER_US,
            _Arguments(rows, task_rows, *source, *result, *counts, reals=reals),
            starts=np.searchsorted(np.sort(targets), np.arange(result[0] + 1)),
            sources=sources[np.argsort(targets, kind="stable")],
            runs=self._runs[:, [1, 0, 2]] if adds else self._runs,
        )
