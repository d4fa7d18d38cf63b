"""Random poolings, for property tests."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from problems import problem


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def problems(*kinds, **named):
    """Takes the dtypes and pool types that `problem` does."""
    return st.randoms().map(lambda draw: problem(draw, *kinds, **named)).filter(bool)
