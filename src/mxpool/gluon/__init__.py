"""Gluon blocks, the model zoo, and the conversion of whole models between layouts."""

from . import model_zoo, nn
from .patches import install

__all__ = ["install", "model_zoo", "nn"]
