"""Problems that between them take every way through the CUDA kernels."""

from problems import Problem


def _window(kernel, stride, pad=0, rank=2):
    return {"kernel": (kernel,) * rank, "stride": (stride,) * rank, "pad": (pad,) * rank}


_LAST, _GLOBAL = {"layout": "NHWC"}, {"global_pool": True}
_UNEVEN = {"count_include_pad": False, "pooling_convention": "full"}

#: Each with what its forward pass is there to exercise.
_PROBLEMS = {
    "bands": ((1, 2, 120, 111), "float32", "max", _window(3, 2, 1)),
    "bands_1d": ((1, 2, 9001), "float32", "avg", {**_window(4, 3, 2, 1), **_UNEVEN}),
    "bands_3d": ((1, 1, 21, 20, 30), "float16", "max", _window(2, 2, 0, 3)),
    "planes_to_a_tile": ((3, 701, 5, 7), "float16", "avg", _window(3, 1, 1)),
    "rows_too_wide_to_stage": ((1, 1, 4, 4001), "float64", "max", _window(3, 2)),
    "few_channels": ((2, 40, 50, 3), "bfloat16", "max", {**_window(2, 2), **_LAST}),
    "vectors": ((2, 13, 14, 264), "float16", "max", {**_window(3, 2, 1), **_LAST}),
    "half_vectors": ((2, 9, 9, 20), "float16", "avg", {**_window(3, 1, 1), **_LAST, **_UNEVEN}),
    "byte_vectors": ((2, 9, 9, 32), "int8", "max", {**_window(2, 2), **_LAST, "return_indices": 1}),
    "odd_channels": ((1, 6, 300, 131), "float32", "avg", {**_window(2, 2), **_LAST}),
    "staged_row_vectors": ((5, 300, 7, 7), "float16", "avg", _GLOBAL),
    "staged_teams": ((2, 3, 60, 60), "float32", "max", {"output_size": 7}),
    "direct_row_vectors": ((1, 3, 150, 151), "float32", "max", _GLOBAL),
    "direct_teams": ((1, 2, 200, 90), "float32", "avg", {"output_size": (3, 11)}),
    "vector_teams": ((2, 30, 30, 72), "bfloat16", "max", {"output_size": 2, **_LAST}),
    "vector_runs": ((2, 20, 20, 260), "float32", "avg", {**_GLOBAL, **_LAST}),
    "long_chains": ((1, 300, 300, 5), "float32", "lp", {**_GLOBAL, **_LAST, "p_value": 2}),
    "large_windows": ((1, 20, 20, 8), "float32", "max", {**_window(13, 1, 6), **_LAST}),
    "upsampling": ((1, 4, 3, 2), "float32", "lp", {"output_size": 50, "p_value": 3}),
    "windows_at_the_limit": (
        (2, 3, 9, 8),
        "float32",
        "max",
        {**_window(2, 2**28 - 1, 2**28), "dilate": (2**28 - 1, 3)},
    ),
    "byte_teams": ((1, 40, 40, 32), "int8", "avg", {**_GLOBAL, **_LAST}),
    "integer_average": ((1, 2, 70, 70), "uint8", "avg", {"output_size": 3}),
}

#: Seed 15 gives aligned buffers, NaN and -inf, and an added gradient.
PROBLEMS = {
    name: Problem(shape, dtype, {**params, "pool_type": pool_type}, seed=15)
    for name, (shape, dtype, pool_type, params) in _PROBLEMS.items()
}
