"""Readers for parameter values, as Python objects or as the strings that MXNet's graphs hold.

A reader raises `Expected`, whose message completes "... but must be".
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

#: MXNet keeps parameters and axis lengths in 32-bit integers.
INT_MAX = 2**31 - 1

Result = TypeVar("Result")

_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,30})L?\s*")  # Python 2 wrote longs as 3L
_BRACKETED = re.compile(r"\s*(?:\((.*)\)|\[(.*)\])\s*", re.DOTALL)


class Expected(Exception):
    pass


def is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip() == "None")


def integer(value: Any) -> int:
    if isinstance(value, str) and (match := _INTEGER.fullmatch(value)):
        value = int(match[1])
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise Expected("an integer")
    if abs(number := operator.index(value)) > INT_MAX:
        raise Expected(f"at most {INT_MAX}")
    return number


def entries(value: Any) -> list[Any]:
    """The items of a sequence, or a lone value as the only item."""
    if isinstance(value, str) and (match := _BRACKETED.fullmatch(value)):
        inside = (match[1] or match[2] or "").strip()
        # NumPy prints its arrays without commas.
        return inside.removesuffix(",").split(",") if "," in inside else inside.split()
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, tuple | list) else [value]


def integers(value: Any) -> tuple[int, ...]:
    return tuple(_entry(item) for item in entries(value))


def integers_or_nones(value: Any) -> tuple[int | None, ...]:
    return tuple(None if is_none(item) else _entry(item) for item in entries(value))


def _entry(item: Any) -> int:
    try:
        return integer(item)
    except Expected:
        raise Expected(f"an integer or a tuple of integers, each at most {INT_MAX}") from None


def real(value: Any) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise Expected("a number")
    return number


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise Expected("True or False")
    return word in ("true", "1")


def choice(names: Collection[str]) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value not in names:
            raise Expected(f"one of {', '.join(names)}")
        return value

    return read


def memoized(
    function: Callable[[Mapping[str, Any]], Result],
) -> Callable[[Mapping[str, Any]], Result]:
    """`function` of a call's keywords, remembered unless a value cannot be hashed."""
    cached = lru_cache(maxsize=1024, typed=True)(lambda **keywords: function(keywords))

    def call(keywords: Mapping[str, Any]) -> Result:
        try:
            return cached(**keywords)
        except TypeError:
            hashable = {k: tuple(x) if type(x) is list else x for k, x in keywords.items()}
        try:
            return cached(**hashable)
        except TypeError:
            return function(keywords)

    return call
