"""The one error that a graph pass raises, and MXNet's errors in brief."""

from __future__ import annotations

import re

import mxnet as mx

#: MXNet picks an exception's type by the start of the message, and may not be able to decode that.
REFUSALS = (mx.MXNetError, ValueError, TypeError, IndexError, AttributeError, NotImplementedError)


class GraphError(ValueError):
    """A graph, a checkpoint or an option that cannot be converted."""


def cause_of(error: Exception) -> str:
    """MXNet's message, without its stack trace and its list of parameters."""
    message = re.split(r"^\w*Error: ", str(error), flags=re.MULTILINE)[-1]
    return message.strip().partition("\n")[0].removesuffix(", Possible Arguments:")[:300]
