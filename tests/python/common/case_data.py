"""Small inputs with their right values. Those with a `stock` field are ones that stock gets wrong.

Non-finite values are strings, and {"runs": [[count, value], ...]} abbreviates a long array. `input`
says that the array is a view, made before (`*_view`) or inside (`recorded_*`) autograd.record.
"""

import json
from pathlib import Path

import numpy as np

CASES = json.loads((Path(__file__).parent / "cases.json").read_text())


def array_of(values, shape):
    if isinstance(values, dict):
        values = np.repeat(*zip(*((value, count) for count, value in values["runs"]), strict=True))
    return np.array(values, np.float64).reshape(shape)
