"""Times region pooling and resizing beside stock MXNet and PyTorch, and prints the table."""

from __future__ import annotations

import argparse
import random
import re
from collections.abc import Iterator
from typing import Any

import report
import run
from engines.regions import MapCase

Layer = tuple[tuple[int, ...], dict[str, Any]]


def _pooled(op: str, shape: tuple[int, ...], boxes: int, side: int, **params: Any) -> Layer:
    size = side if op == "PSROIPooling" else (side, side)
    return shape, {"op": op, "boxes": boxes, "pooled_size": size, "spatial_scale": 0.0625, **params}


def _resized(shape: tuple[int, ...], height: int, width: int) -> Layer:
    return shape, {"op": "BilinearResize2D", "height": height, "width": width}


def _upsampled(shape: tuple[int, ...], scale: int, kind: str = "nearest") -> Layer:
    filters = {"num_filter": shape[1]} if kind == "bilinear" else {}
    return shape, {"op": "UpSampling", "scale": scale, "sample_type": kind, **filters}


def models(_: random.Random) -> Iterator[Layer]:
    """Layers of Faster R-CNN, FPN, R-FCN, DeepLab, PSPNet, YOLOv3 and FCN."""
    yield _pooled("ROIAlign", (1, 1024, 42, 63), 200, 14)
    yield _pooled("ROIAlign", (1, 256, 200, 272), 512, 7, sample_ratio=2)
    yield _pooled("ROIPooling", (1, 512, 37, 57), 256, 7)
    yield _pooled("PSROIPooling", (1, 1029, 38, 50), 300, 7, output_dim=21)
    yield _resized((2, 256, 33, 41), 129, 129)
    yield _resized((2, 21, 60, 60), 480, 480)
    yield _resized((2, 512, 6, 6), 60, 60)
    yield _resized((1, 3, 720, 1280), 360, 640)
    yield _upsampled((8, 128, 26, 26), 2)
    yield _upsampled((1, 21, 64, 64), 8, "bilinear")


def drawn(rng: random.Random) -> Iterator[Layer]:
    """Shapes from the seed, which nothing has been tuned to."""

    def maps(*channels: int) -> tuple[int, ...]:
        return rng.randint(1, 3), rng.choice(channels), rng.randint(14, 70), rng.randint(14, 70)

    for _ in range(2):
        wide, boxes, side = (96, 160, 256, 384), rng.randint(50, 300), rng.randint(5, 9)
        yield _pooled("ROIAlign", maps(*wide), boxes, side, sample_ratio=rng.choice([-1, 2]))
        yield _pooled("ROIPooling", maps(*wide), boxes, side)
        classes = rng.choice([8, 10, 21, 31])
        yield _pooled("PSROIPooling", maps(classes * side**2), boxes, side, output_dim=classes)
        shape, factor = maps(19, 48, 150, 256), rng.choice([0.6, 1.5, 2, 3.3, 4])
        yield _resized(shape, int(shape[2] * factor), int(shape[3] * factor))
        yield _upsampled(maps(*wide), rng.randint(2, 4))
        yield _upsampled(maps(19, 64, 128), rng.randint(2, 4), "bilinear")


def corners(_: random.Random) -> Iterator[Layer]:
    """Few boxes, few channels, small maps, and shrinking."""
    yield _pooled("ROIAlign", (1, 256, 200, 272), 8, 7, sample_ratio=2)
    yield _pooled("ROIAlign", (16, 1, 200, 272), 64, 28, sample_ratio=2)
    yield _pooled("ROIAlign", (1, 3, 480, 640), 20, 32)
    yield _pooled("ROIAlign", (1, 490, 38, 50), 300, 7, sample_ratio=2, position_sensitive=True)
    yield _pooled("ROIPooling", (2, 256, 50, 68), 4, 6)
    yield _pooled("ROIPooling", (1, 3, 240, 320), 100, 7)
    yield _resized((1, 256, 1, 1), 65, 65)
    yield _resized((1, 64, 256, 256), 32, 32)
    yield _resized((1, 1, 300, 400), 600, 800)
    yield _resized((4, 12, 50, 50), 75, 75)
    yield _resized((1, 16, 8, 8), 16, 16)
    yield _upsampled((1, 256, 7, 7), 2)
    yield _upsampled((1, 3, 256, 256), 4)


SUITES = {"models": models, "corners": corners, "drawn": drawn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", default="models", choices=SUITES)
    add("--peers", help="a Python that has PyTorch and torchvision")
    add("--engines", nargs="*", choices=("stock", "PyTorch"), default=["stock", "PyTorch"])
    add("--threads", type=int, default=2)
    add("--avx2", action="store_true", help="hold the engines to AVX2")
    add("--rounds", type=int, default=3, help="turns that each engine gets per case")
    add("--seed", type=int, default=random.randrange(10**6))
    add("--only", default="", help="a regular expression that a row must match")
    options = parser.parse_args()
    if "PyTorch" in options.engines and not options.peers:
        parser.error("--peers is needed for PyTorch")
    cases = [
        MapCase(shape, params, last, train)
        for shape, params in SUITES[options.suite](random.Random(options.seed))
        for last in (False, True)
        for train in (False, True)
    ]
    table, rows = report.Table(["mxpool"], options.engines), []
    for name in table.names:
        run.ENGINES[name] = run.Setup("regions", {"library": name}, is_peer=name == "PyTorch")
    engines = {name: run.Engine(name, options) for name in table.names}
    print(", ".join(dict.fromkeys(engine.version for engine in engines.values())))
    print(f"{report.processor()}, {options.threads} threads, seed {options.seed}, times in ms\n")
    print(table.header())
    for case in (each for each in cases if re.search(options.only, report.label(each))):
        rows.append(run.measure_times(case, engines, options.rounds))
        print(table.line(rows[-1]), flush=True)
    print(table.summary(rows))
    for engine in engines.values():
        engine.close()


if __name__ == "__main__":
    main()
