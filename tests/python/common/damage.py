"""Damages a saved model at random. `mxpool convert` must give a result or a GraphError.

As a script it takes a number of rounds and a seed, and prints how many were converted.
"""

import copy
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path

import mxnet as mx

from mxpool.graph import GraphError, files
from mxpool.graph.layout import table
from mxpool.graph.layout.options import CHOICES, Goal
from mxpool.graph.layout.report import report
from mxpool.graph.layout.rewrite import rewrite

STORED = Path(__file__).with_name("stored")
WORDS = [
    *(0, 1, -1, 2, 3, -4, 7, 1.5, "nan", 2**31 - 1, -(2**31), 10**11, True, None),
    *("x", "é", "NHWC", "NWC", "NCDHW", "OIHW", "prelu", "avg", "(3L, 3L)", "(", "", "\\", "\n"),
    *((), (0,), (1, 1), [1, 2, 3], (0,) * 4, (0, 2, 3, 1), (-4,), (-3, -2), (None, 1), (1,) * 7),
]
VALUES = [None, True, 0, -1, 5, 2**31, 1.5, "", "x", [], {}, [0], [[0, 0]], [[0, 9, 0]], {"a": 1}]
NAMES = [
    *("axis", "axes", "dim", "layout", "weight_layout", "kernel", "shape", "keepdims", "num_args"),
    *("output_size", "__shape__", "__layout__", "__axes__", "__folded__", "__dtype__"),
]


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _damage_a_node(saved, rng):
    number = rng.randrange(len(saved["nodes"]))
    node = saved["nodes"][number]
    attrs = node.setdefault("param" if "param" in node else "attrs", {})
    kind = rng.randrange(6)
    if kind == 0:
        node["op"] = rng.choice([*table.RULES, *mx.operator.get_all_registered_operators()[::9]])
        if rng.random() < 0.7:
            attrs.clear()
    elif kind == 1 and node["inputs"]:
        rng.choice(node["inputs"])[0] = rng.randrange(number)
    elif kind == 2:
        saved["heads"].append([number, 0, 0])
    elif kind == 3 and attrs:
        del attrs[rng.choice(list(attrs))]
    else:
        name = rng.choice(list(attrs) if attrs and kind == 4 else NAMES)
        attrs[name] = str(rng.choice(WORDS))


def damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        content[at : at + rng.choice([0, 1, 1, 1, 4, 10**9])] = rng.randbytes(rng.randint(0, 2))
    return bytes(content)


def damaged_graph(content, rng):
    if rng.random() < 0.1:
        return damaged_bytes(content, rng)
    saved = json.loads(content)
    for _ in range(rng.randint(1, 2)):
        _damage_a_node(saved, rng)
    if rng.random() < 0.2:
        owner, key = rng.choice(list(_places(saved)))
        owner[key] = copy.deepcopy(rng.choice(VALUES))
        if rng.random() < 0.3:
            del owner[key]
    return json.dumps(saved).encode()


def main(rounds, seed):
    warnings.simplefilter("ignore")
    graphs = [path.read_bytes() for path in sorted(STORED.glob("*.json"))]
    params, converted = (STORED / "channels-last-0000.params").read_bytes(), 0
    with tempfile.NamedTemporaryFile() as file:
        for number in range(rounds):
            rng = random.Random(f"{seed} {number}")
            print(f"round {number}", file=sys.stderr, flush=True)
            ends = (rng.choice([*CHOICES, *CHOICES[:2] * 9]) for _ in "io")
            try:
                if rng.random() < 0.1:
                    Path(file.name).write_bytes(damaged_bytes(params, rng))
                    files.read_shapes(Path(file.name))
                else:
                    symbol = files.parse_graph(damaged_graph(rng.choice(graphs), rng))
                    report(rewrite(symbol, Goal(rng.random() < 0.5, *ends)).symbol)
                converted += 1
            except GraphError as error:
                assert str(error).strip()
    print(converted)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
