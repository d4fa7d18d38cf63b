import pytest
from zoo import NAMES, assert_same_predictions, both_models, images_for


def test_there_are_34():
    assert len(NAMES) == 34


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_stock(name, tmp_path):
    x = images_for(name, batch=3)  # as many images as channels
    one, two, _ = assert_same_predictions(*both_models(name, x, tmp_path), x)
    # The comparison would prove little if the output hardly depended on the input.
    assert abs(one - two).max() > 1e-3 * abs(one).max()
