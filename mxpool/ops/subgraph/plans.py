"""The routine of a subgraph.

Its members fall into *sections*. Each takes as many samples at a time as keep its feature maps in
the cache, and that number grows as the maps shrink, so that deep layers read their weights once::

    thread 0:  sample 0, sample 1  ->  samples 0-1  \\
                                                      ->  samples 0-3, with the whole team
    thread 1:  sample 2, sample 3  ->  samples 2-3  /

Where the samples can be shared out evenly, each thread takes its own through a section. It then
waits for no other, and reads nothing that another has written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mxpool.core.dtypes import itemsize_of
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.operator import Plan
from mxpool.core.routine import Array, Pass, Routine, Space, Turn
from mxpool.jit.threads import team_of, thread_count

from ..use import Use
from . import placement
from .body import REMEMBERED, Body, Kind, Member

#: What a member should read and write in one turn, for that to stay in the cache.
_CACHED_BYTES = 2 << 20
#: The least that it should, for each byte of its weights.
_DATA_PER_WEIGHT = 1


class _Part(NamedTuple):
    """A member's routine, or a section's."""

    routine: Routine
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    #: How often it runs, and the bytes by which some of its tensors advance each time.
    repeats: int = 1
    advances: Mapping[Any, int] = {}
    #: The threads that each take some of those turns, or 0 if the team takes each together.
    branches: int = 0


class SubgraphPlan(Plan):
    has_train_mode = True
    has_gradient = False

    def __init__(self, body: Body, known: Mapping[int, Shape]) -> None:
        self._body, self._shapes = body, body.shapes(known)

    def forward(self, routine: Routine) -> None:
        body = self._body
        inputs, (batched, sections) = range(body.inputs), self._sections(routine.pass_)
        if len(sections) == 1 and sections[0][1] == 1:
            return self._add_members(routine, body.members, self._shapes, inputs, body.outputs)
        parts = [self._section(members, repeats, batched) for members, repeats in sections]
        sizes = {each: self._nbytes(each, self._shapes) for part in parts for each in part.outputs}
        _add_parts(routine, parts, sizes, _outer(inputs, body.outputs), {})

    def _nbytes(self, tensor: Any, shapes: Mapping[int, Shape]) -> int:
        return math.prod(shapes[tensor]) * itemsize_of(self._body.dtypes[tensor])

    def _use(self, member: Member, shapes: Mapping[int, Shape]) -> Use:
        given = (
            tuple(map(known.__getitem__, member.inputs)) for known in (shapes, self._body.dtypes)
        )
        return _use(member.kind, *given)

    def _batched(self) -> set[int]:
        """The tensors that hold a part for each sample, if the samples are independent."""
        batched: set[int] = set()
        shared: set[int] = set()
        for member in self._body.members:
            with member.blamed():
                names = self._use(member, self._shapes).plan.batched
            if not names:
                return set()
            for name, tensor in member.tensors.items():
                (batched if name in names or tensor in member.outputs else shared).add(tensor)
        alike = len({self._shapes[tensor][0] for tensor in batched}) == 1
        return batched if alike and not batched & shared else set()

    def _sections(self, pass_: Pass) -> tuple[set[int], list[tuple[list[Member], int]]]:
        """The batched tensors, and each section's members and repeats."""
        members = self._body.members
        several = max(self._shapes[self._body.outputs[0]][:1], default=0) > 1
        if pass_ is not Pass.INFER or not several or not (batched := self._batched()):
            return set(), [(members, 1)]
        repeats, found = 1, []
        for member in reversed(members):  # none has fewer repeats than a later one
            repeats = max(repeats, self._repeats(member, batched))
            found.append((member, repeats))
        runs = itertools.groupby(reversed(found), lambda pair: pair[1])
        return batched, [([member for member, _ in run], repeats) for repeats, run in runs]

    def _repeats(self, member: Member, batched: set[int]) -> int:
        """The turns that it would like to take. Their number divides the samples."""
        tensors, samples = {*member.tensors.values()}, self._shapes[min(batched)][0]
        data, weights = (
            sum(self._nbytes(tensor, self._shapes) for tensor in some)
            for some in (tensors & batched, tensors - batched)
        )
        if not weights:
            return 1  # it goes along with the layers after it
        threads = thread_count() if samples % thread_count() == 0 else 1
        wanted = max(ceil_div(data, _CACHED_BYTES), threads)
        affordable = int(data / (_DATA_PER_WEIGHT * weights + 1))  # each turn reads the weights
        counts = range(threads, min(wanted, affordable, samples) + 1, threads)
        return max((count for count in counts if samples % count == 0), default=1)

    def _section(self, members: list[Member], repeats: int, batched: set[int]) -> _Part:
        shapes = dict(self._shapes)
        shapes |= {t: (shapes[t][0] // repeats, *shapes[t][1:]) for t in batched}
        written = [tensor for member in members for tensor in member.outputs]
        inputs = sorted({tensor for member in members for tensor in member.inputs} - {*written})
        later = (member for member in self._body.members if member.outputs[0] > written[-1])
        needed = {*self._body.outputs, *(tensor for member in later for tensor in member.inputs)}
        outputs = [tensor for tensor in written if tensor in needed]
        routine, threads = Routine((), (), Pass.INFER), thread_count()
        branches = threads if threads > 1 and repeats % threads == 0 else 0
        with team_of(1 if branches else threads):
            self._add_members(routine, members, shapes, inputs, outputs)
        advances = {t: self._nbytes(t, shapes) for t in batched & {*inputs, *outputs}}
        return _Part(routine, inputs, outputs, repeats, advances, branches)

    def _add_members(
        self,
        routine: Routine,
        members: Sequence[Member],
        shapes: Mapping[int, Shape],
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        outer, uses = _outer(inputs, outputs), [self._use(member, shapes) for member in members]
        slices = placement.slices(members, uses, outer) if routine.pass_ is Pass.INFER else {}
        sizes: dict[Hashable, int] = {}
        parts = []
        for member, use in zip(members, uses, strict=True):
            mine = {name: slices[t] for name, t in member.tensors.items() if t in slices}
            pitches = {name: each.pitch for name, each in mine.items() if each.pitch}
            in_place = tuple(name for name, each in mine.items() if each.copier is member)
            with member.blamed():
                own = _routine(use, routine.pass_, thread_count(), in_place, **pitches)
            hidden = dict(_hidden(member, use, own))
            sizes |= hidden | {tensor: self._nbytes(tensor, shapes) for tensor in member.outputs}
            parts.append(_Part(own, member.inputs, (*member.outputs, *hidden)))
        itemsizes = {tensor: itemsize_of(self._body.dtypes[tensor]) for tensor in slices}
        inside = {t: (each.whole, each.channel * itemsizes[t]) for t, each in slices.items()}
        _add_parts(routine, parts, sizes, outer, inside)


@lru_cache(maxsize=REMEMBERED)
def _use(kind: Kind, shapes: tuple[Shape, ...], dtypes: tuple[str, ...]) -> Use:
    return Use.of(kind.operator, kind.params, kind.signature, shapes, dtypes, None)


@lru_cache(maxsize=REMEMBERED)
def _routine(
    use: Use, pass_: Pass, threads: int, in_place: tuple[str, ...], **pitches: int
) -> Routine:
    """For a team of the present size, `threads`."""
    serving = use.serving(pass_, differentiated=False)
    assert serving is not None
    return use.routine(serving, pitches=pitches, in_place=in_place)


def _hidden(member: Member, use: Use, routine: Routine) -> Iterator[tuple[Hashable, int]]:
    """A member's hidden outputs, and the bytes that its routine writes to each."""
    for name in use.signature.hidden:
        nbytes = math.prod(use.shapes[name]) * itemsize_of(use.dtypes[name])
        yield (member.outputs, name), nbytes * routine.uses(routine[name])


def _outer(inputs: Sequence[int], outputs: Sequence[int]) -> dict[Any, Array]:
    places = {tensor: Array(Space.INPUT, number) for number, tensor in enumerate(inputs)}
    return places | {tensor: Array(Space.OUTPUT, number) for number, tensor in enumerate(outputs)}


def _add_parts(
    routine: Routine,
    parts: Sequence[_Part],
    sizes: Mapping[Any, int],
    outer: Mapping[Any, Array],
    inside: Mapping[Any, tuple[int, int]],
) -> None:
    """`inside` has the tensors that lie in another, with their offsets. The rest go in an arena."""
    sizes = {tensor: size for tensor, size in sizes.items() if tensor not in outer}
    sizes |= {part.routine: part.routine.scratch_bytes * (part.branches or 1) for part in parts}
    needs = [
        [inside.get(tensor, (tensor,))[0] for tensor in (*part.inputs, *part.outputs, part.routine)]
        for part in parts
    ]
    offsets, total = placement.arena(needs, sizes)
    start = routine.allocate(total)
    places = {**outer, **{thing: start.plus(offset) for thing, offset in offsets.items()}}
    places |= {tensor: places[whole].plus(offset) for tensor, (whole, offset) in inside.items()}
    for part in parts:
        turns = []
        for turn in range(part.repeats):
            inputs, outputs = (
                [places[tensor].plus(turn * part.advances.get(tensor, 0)) for tensor in tensors]
                for tensors in (part.inputs, part.outputs)
            )
            thread = turn * part.branches // part.repeats
            scratch = places[part.routine].plus(thread * part.routine.scratch_bytes)
            turns.append(Turn(inputs, outputs, scratch, thread + 1 if part.branches else 0))
        routine.include(part.routine, turns)
