"""Each case's gain over its fastest peer, by the size of its input."""

from __future__ import annotations

import math

from report import PEERS, Row, groups, mean_gain

WIDTH, HEIGHT, LEFT, TOP, GAP = 190, 220, 44, 48, 16
MEGABYTES, GAINS = (0.04, 600), (0.2, 64)


def _fraction(value: float, bounds: tuple[float, float]) -> float:
    low, high = bounds
    return math.log(min(max(value, low), high) / low) / math.log(high / low)


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def _height(gain: float) -> float:
    return TOP + HEIGHT * (1 - _fraction(gain, GAINS))


def _panel(left: int, name: str, rows: list[Row]) -> list[str]:
    middle = left + WIDTH / 2
    parts = [
        _text(middle, 18, name),
        _text(middle, 36, f"mean {mean_gain(rows, *PEERS) or 0:.1f}x"),
    ]
    for gain in (0.25, 1, 4, 16, 64):
        colour = "#444" if gain == 1 else "#ddd"
        parts.append(f'<path d="M{left} {_height(gain):.0f}h{WIDTH}" stroke="{colour}"/>')
        if left == LEFT:
            parts.append(_text(left - 6, _height(gain) + 4, f"{gain}x", "end"))
    for size in (0.1, 1, 10, 100):
        parts.append(_text(left + WIDTH * _fraction(size, MEGABYTES), TOP + HEIGHT + 16, str(size)))
    for row in rows:
        if gain := row.gain(*PEERS):
            x = left + WIDTH * _fraction(row.case.nbytes / 1e6, MEGABYTES)
            colour = "#1f6fb299" if gain >= 1 else "#c8502a99"
            parts.append(f'<circle cx="{x:.0f}" cy="{_height(gain):.0f}" r="2.5" fill="{colour}"/>')
    return parts


def svg(rows: list[Row]) -> str:
    width, height = LEFT + 4 * (WIDTH + GAP), TOP + HEIGHT + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(width / 2, height - 8, "Speed relative to the fastest peer, by input size in MB"),
    ]
    for index, (name, group) in enumerate(groups(rows).items()):
        parts += _panel(LEFT + index * (WIDTH + GAP), name, group)
    return "\n".join([*parts, "</svg>\n"])
