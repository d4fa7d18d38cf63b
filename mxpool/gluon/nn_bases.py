"""What the pooling blocks do, for any rank. `nn` gives each rank its name and signature."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar

from mxnet.gluon import HybridBlock
from mxnet.util import is_np_array

from mxpool.core import parsing
from mxpool.core.errors import OperatorError
from mxpool.core.layout import Layout
from mxpool.native.functions import max_unpool
from mxpool.ops.pooling.params import PoolingParams
from mxpool.ops.pooling.unpool import UnpoolParams

#: One int for every axis, or one per axis.
Size = int | Sequence[int]
#: As Size, where None keeps an axis as it is.
OutputSize = int | Sequence[int | None]
#: As Size, where an axis may also have a pair (before, after); or "same".
Padding = int | Sequence[int | Sequence[int]] | str


def per_axis(name: str, value: Any, rank: int, number: type = Integral) -> tuple[Any, ...]:
    values = (value,) * rank if isinstance(value, number) else parsing.entries(value)
    if len(values) != rank:
        one = "an int" if number is Integral else "a number"
        raise OperatorError(f"{name} is {value!r}, but must be {one} or have {rank} entries")
    return tuple(int(each) if isinstance(each, Integral) else each for each in values)


class _Pooling(HybridBlock):
    """Calls the operator with `_kwargs`, which are checked when the block is made."""

    rank: ClassVar[int]
    _check: ClassVar[Any] = PoolingParams.parse

    def __init__(self, layout: str, attributes: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        first, last = (str(Layout(self.rank, last)) for last in (False, True))
        if layout not in (first, last):
            raise OperatorError(f"layout is {layout!r}, but must be {first} or {last}")
        self._kwargs = {name: value for name, value in attributes.items() if value is not None}
        self._kwargs["layout"] = layout
        self._check(self._kwargs)

    def _per_axis(self, name: str, value: Any) -> tuple[Any, ...]:
        return per_axis(name, value, self.rank)

    def _window(self, pool_size: Size, strides: Size | None) -> dict[str, Any]:
        return {
            "kernel": self._per_axis("pool_size", pool_size),
            "stride": self._per_axis("strides", pool_size if strides is None else strides),
        }

    def _alias(self) -> str:
        return "pool"

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        pooling = F.npx.pooling if is_np_array() else F.Pooling
        result = pooling(x, name="fwd", **self._kwargs)
        return (result[0], result[1]) if "return_indices" in self._kwargs else result

    def __repr__(self) -> str:
        shown = {"kernel": "size", "pad": "padding", "pad_end": "padding_end", "dilate": "dilation"}
        settings = (f"{shown.get(name, name)}={value}" for name, value in self._kwargs.items())
        return f"{type(self).__name__}({', '.join(settings)})"


class _Sliding(_Pooling):
    def __init__(
        self,
        pool_size: Size,
        strides: Size | None,
        padding: Padding,
        layout: str,
        ceil_mode: bool,
        *,
        reducer: dict[str, Any],
        dilation: Size = 1,
        **kwargs: Any,
    ) -> None:
        attributes = self._window(pool_size, strides)
        convention = "full" if ceil_mode else "valid"
        if isinstance(padding, str):
            if padding not in ("same", "valid"):
                raise OperatorError(f"padding is {padding!r}, but must be 'same', 'valid' or sizes")
            convention, padding = "same_upper" if padding == "same" else convention, 0
        sides = [parsing.entries(each) for each in self._per_axis("padding", padding)]
        if any(len(pair) not in (1, 2) for pair in sides):
            raise OperatorError(f"padding is {padding!r}, but an axis has only two sides")
        before, after = (tuple(pair[side] for pair in sides) for side in (0, -1))
        dilate = self._per_axis("dilation", dilation)
        attributes.update(
            pad=before,
            pad_end=None if after == before else after,
            dilate=None if set(dilate) == {1} else dilate,
            pooling_convention=convention,
            global_pool=False,
            **reducer,
        )
        super().__init__(layout, attributes, **kwargs)


class _MaxPool(_Sliding):
    def __init__(self, *window: Any, return_indices: bool = False, **kwargs: Any) -> None:
        reducer = {"pool_type": "max", "return_indices": return_indices or None}
        super().__init__(*window, reducer=reducer, **kwargs)


class _AvgPool(_Sliding):
    def __init__(
        self, *window: Any, count_include_pad: bool, divisor: int | None = None, **kwargs: Any
    ) -> None:
        reducer = {"pool_type": "avg", "count_include_pad": count_include_pad, "divisor": divisor}
        super().__init__(*window, reducer=reducer, **kwargs)


class _LpPool(_Sliding):
    def __init__(self, *window: Any, p: int = 2, **kwargs: Any) -> None:
        super().__init__(*window, reducer={"pool_type": "lp", "p_value": p}, **kwargs)


class _GlobalPool(_Pooling):
    pool_type: ClassVar[str]

    def __init__(self, layout: str, *, return_indices: bool = False, **kwargs: Any) -> None:
        # Stock's quantization and ONNX export want a kernel even here.
        attributes = {**self._window(1, 1), "pad": (0,) * self.rank, "pooling_convention": "full"}
        attributes.update(
            global_pool=True, pool_type=self.pool_type, return_indices=return_indices or None
        )
        super().__init__(layout, attributes, **kwargs)


class _AdaptivePool(_Pooling):
    pool_type: ClassVar[str]

    def __init__(
        self, output_size: OutputSize, layout: str, *, return_indices: bool = False, **kwargs: Any
    ) -> None:
        attributes = {
            "output_size": self._per_axis("output_size", output_size),
            "pool_type": self.pool_type,
            "return_indices": return_indices or None,
        }
        super().__init__(layout, attributes, **kwargs)


class _MaxUnpool(_Pooling):
    _check = UnpoolParams.parse

    def __init__(
        self,
        pool_size: Size,
        strides: Size | None,
        padding: Size,
        layout: str,
        *,
        output_size: Size | None = None,
        **kwargs: Any,
    ) -> None:
        attributes = {**self._window(pool_size, strides), "pad": self._per_axis("padding", padding)}
        if output_size is not None:
            attributes["output_size"] = self._per_axis("output_size", output_size)
        super().__init__(layout, attributes, **kwargs)

    def _alias(self) -> str:
        return "unpool"

    def hybrid_forward(self, F: Any, x: Any, indices: Any) -> Any:  # type: ignore[override]
        return max_unpool(x, indices, name="fwd", **self._kwargs)
