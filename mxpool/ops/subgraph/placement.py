"""Where the tensors of a subgraph lie: in one arena, where a dead tensor's place is reused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mxpool.core.routine import whole_lines

from ..use import Use
from .body import Member


class Slice(NamedTuple):
    """Some channels of another tensor."""

    whole: int
    channel: int  # the first
    pitch: int


def slices(
    members: Sequence[Member], uses: Sequence[Use], outer: Collection[int]
) -> dict[int, Slice]:
    """The tensors that can lie inside a concatenation from the start, so that nothing copies them.

    `outer` are those that have a place already.
    """
    refusals: dict[int, int] = defaultdict(int)
    for member, use in zip(members, uses, strict=True):
        for name, tensor in member.tensors.items():
            refusals[tensor] += name not in use.plan.sliceable
    found: dict[int, Slice] = {}
    for member, use in zip(reversed(members), reversed(uses), strict=True):
        for name, channel in use.plan.contained.items():
            tensor, result = member.tensors[name], member.outputs[0]
            if refusals[tensor] == 1 and tensor not in outer:  # the concatenation's own
                whole = found.get(result) or Slice(result, 0, use.shapes["output"][-1])
                found[tensor] = whole._replace(channel=whole.channel + channel)
    return found


def arena(
    needs: Sequence[Iterable[Hashable]], sizes: Mapping[Hashable, int]
) -> tuple[dict[Hashable, int], int]:
    """The offset of each thing that has a size, given those that each step needs; and the total.

    Each takes the lowest gap that it fits.
    """
    last = {thing: step for step, things in enumerate(needs) for thing in things}
    offsets: dict[Hashable, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last step
    total = 0
    for step, things in enumerate(needs):
        live = [each for each in live if each[2] >= step]
        for thing in things:
            if thing in offsets or thing not in sizes:
                continue
            start, size = 0, whole_lines(sizes[thing])
            for low, high, _ in sorted(live):
                if low - start >= size:
                    break
                start = max(start, high)
            offsets[thing], total = start, max(total, start + size)
            live.append((start, start + size, last[thing]))
    return offsets, total
