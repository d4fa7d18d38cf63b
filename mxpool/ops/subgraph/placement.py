"""Where the tensors of a subgraph lie: in one arena, where a dead tensor's place is reused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mxpool.core.routine import whole_lines

from ..use import Use
from .body import Member


class Slice(NamedTuple):
    """Some channels of another tensor, or with a pitch of 0 all of it."""

    whole: int
    channel: int  # the first
    pitch: int
    #: The member that would otherwise copy it.
    copier: Member


def slices(
    members: Sequence[Member], uses: Sequence[Use], outer: Collection[int]
) -> dict[int, Slice]:
    """The tensors that can lie inside a concatenation of them, or inside what they are cut from.

    `outer` are those that have a place already.
    """
    pairs = list(zip(members, uses, strict=True))
    dense_uses = Counter[int]()  # the reads and writes of each tensor that cannot take a pitch
    for member, use in pairs:
        dense_uses.update(t for name, t in member.tensors.items() if name not in use.plan.sliceable)
    found: dict[int, Slice] = {}

    def place(tensor: int, whole: int, channel: int, pitch: int, member: Member) -> None:
        if tensor not in outer and tensor not in found:
            if around := found.get(whole):
                whole, channel, pitch = (
                    around.whole,
                    around.channel + channel,
                    around.pitch or pitch,
                )
            found[tensor] = Slice(whole, channel, pitch, member)

    for member, use in reversed(pairs):
        for name, channel in use.plan.contained.items():
            if dense_uses[tensor := member.tensors[name]] == 1:  # this one
                place(tensor, member.outputs[0], channel, use.shapes["output"][-1], member)
    for member, use in pairs:
        for name, first in use.plan.views.items():
            if first is None:
                place(member.tensors[name], member.inputs[0], 0, 0, member)
            elif not dense_uses[member.tensors[name]]:
                place(member.tensors[name], member.inputs[0], first, use.shapes["data"][-1], member)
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
