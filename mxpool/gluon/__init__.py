"""Gluon blocks, the model zoo, and the conversion of whole models between layouts."""

from . import model_zoo, nn

__all__ = ["model_zoo", "nn"]
