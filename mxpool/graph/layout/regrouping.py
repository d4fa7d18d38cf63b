"""`Reshape` as splits and merges of groups of axes, which can be done in any order of the groups.

A channel shuffle begins with ``(0, -4, 2, -1, -2)``. Its groups are N, C in two, H and W. So on
channels-last data the same is done by ``(0, 0, 0, -4, 2, -1)``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import axes as ax
from .axes import Order

#: Codes that read lengths at their place in the data's shape: how many they read, and give.
_POSITIONAL = {0: (1, 1), -3: (2, 1), -4: (1, 2)}


class Group(NamedTuple):
    """Adjacent axes of the data, and those of the result that hold the same values."""

    sources: range
    results: range
    codes: tuple[int, ...]

    @property
    def is_positional(self) -> bool:
        return self.codes[0] in _POSITIONAL


def _codes_by_group(codes: Sequence[int], rank: int) -> list[tuple[tuple[int, ...], int, int]]:
    """With how many axes each reads and gives. Adjacent lengths, and -1, make one group."""
    parts: list[tuple[tuple[int, ...], int, int]] = []
    rest = iter(codes)
    for code in rest:
        if code == -2:
            parts += [((0,), 1, 1)] * (rank - sum(read for _, read, _ in parts))
        elif code in _POSITIONAL:
            lengths = (next(rest, 0), next(rest, 0)) if code == -4 else ()
            parts.append(((code, *lengths), *_POSITIONAL[code]))
        else:
            before = parts.pop()[0] if parts and parts[-1][0][0] not in _POSITIONAL else ()
            parts.append(((*before, code), len(before) + 1, len(before) + 1))
    return parts


def groups_of(codes: Sequence[int], rank: int, lengths: dict[int, int]) -> list[Group]:
    """Empty if the codes do not tell. `lengths` are those of the data's that are known, by axis."""
    groups, source, result = [], 0, 0
    for own, read, given in _codes_by_group(codes, rank):
        groups.append(Group(range(source, source + read), range(result, result + given), own))
        source, result = source + read, result + given
    if groups and not groups[-1].is_positional:  # it takes whatever is left
        groups[-1] = groups[-1]._replace(sources=range(groups[-1].sources.start, rank))
    # Two groups of lengths could trade values with each other.
    if sum(not group.is_positional for group in groups) > 1 or not all(g.sources for g in groups):
        return []
    if [axis for group in groups for axis in group.sources] != list(range(rank)):
        return []
    return [part for group in groups for part in _without_kept_axis(group, lengths)]


def _without_kept_axis(group: Group, lengths: dict[int, int]) -> list[Group]:
    """An axis at either end that keeps its length is a group of its own."""
    if not group.is_positional and min(map(len, group)) > 1:
        for end, cut in ((0, 1), (-1, -1)):
            if lengths.get(group.sources[end]) == group.codes[end]:
                parts = (slice(None, cut), slice(cut, None))
                return [Group(group.sources[p], group.results[p], group.codes[p]) for p in parts]
    return [group]


class Regrouping(NamedTuple):
    """A `Reshape` with these codes turns data in one order into the result in another."""

    data_order: Order
    codes: tuple[int, ...]
    result_order: Order


def in_order(groups: Sequence[Group], order: Order) -> Regrouping | None:
    """With the groups arranged as their first axes are in `order`, if codes can say that."""
    arranged = sorted(groups, key=lambda group: order.index(group.sources[0]))
    shifted = False
    for group in arranged:
        if shifted and group.is_positional:
            return None
        shifted |= not group.is_positional and len(group.codes) != len(group.sources)
    return Regrouping(
        ax.simplified([axis for group in arranged for axis in group.sources]),
        tuple(code for group in arranged for code in group.codes),
        ax.simplified([axis for group in arranged for axis in group.results]),
    )
