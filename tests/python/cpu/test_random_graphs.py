"""Seeded random models, channels-last by every route, against stock's operators in float64."""

import routes
from processes import python


def test_every_route_agrees():
    """The stage `soak` runs 5,000."""
    output = python(routes.__file__, 0, 80, MXNET_SUBGRAPH_VERBOSE=0)
    assert output.endswith("80 of 80 graphs agree\n")


def test_every_route_agrees_under_accelerate():
    output = python(routes.__file__, 80, 140, "accelerate", MXNET_SUBGRAPH_VERBOSE=0)
    assert output.endswith("60 of 60 graphs agree\n")
