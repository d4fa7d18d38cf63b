"""Downloads 47 MB of weights, once."""

import pytest
from PIL import Image
from processes import ROOT, python
from skimage import data

EXAMPLE = ROOT / "examples/classify.py"


def best(*arguments):
    probability, label = python(EXAMPLE, *arguments).splitlines()[0].split(None, 1)
    return float(probability), label


def test_the_cat():
    assert best() == (pytest.approx(0.97, abs=0.02), "Egyptian cat")


def test_a_photo_from_a_file(tmp_path):
    Image.fromarray(data.coffee()).convert("RGBA").save(tmp_path / "coffee.png")
    assert best(tmp_path / "coffee.png")[1] == "espresso"


def test_a_file_that_is_no_photo():
    assert "cannot identify image file" in python(EXAMPLE, EXAMPLE, status=2)
