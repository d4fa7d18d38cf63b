"""The one error that a graph pass raises, and MXNet's errors in brief."""

from __future__ import annotations

import re

import mxnet as mx

#: What a call into MXNet may raise. It picks the type by the start of the error's message.
REFUSALS = (mx.MXNetError, ValueError, TypeError, IndexError, AttributeError, NotImplementedError)


class GraphError(ValueError):
    """A graph, a checkpoint or an option that cannot be converted."""


def cause_of(error: Exception) -> str:
    """MXNet's message, without its stack trace and its list of parameters."""
    lines = (line for line in str(error).splitlines() if not re.match(r"Traceback|\s|$", line))
    message = re.sub(r"^(\w*Error: )+|, (Possible Arguments:|in operator .*)$", "", next(lines, ""))
    node = re.search(r'in operator (\w+)\(name="(.*?)"', str(error))
    return (f"{node[1]} {node[2]!r}: " if node else "") + (message[:300] or type(error).__name__)
