import mxnet as mx
import pytest
from case_data import CASES
from driving import Layer
from known_cases import call, check, data_of, uses_numpy_shapes

import mxpool  # noqa: F401


def cases(failing):
    chosen = [case for case in CASES if ("expected_error" in case) == failing]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


@cases(failing=False)
@pytest.mark.parametrize("hybridized", [False, True])
def test_values(case, hybridized, backend):
    layer = Layer(lambda F, x: call(case, x, F))
    layer.hybridize(hybridized, inline_limit=0)
    with mx.np_shape(uses_numpy_shapes(case)):
        check(case, layer)


@cases(failing=True)
def test_errors_come_at_the_call_and_at_shape_inference(case):
    named = "|".join([*case["params"], "data", "kernel", "p_value"])
    with mx.np_shape(uses_numpy_shapes(case)):
        x = data_of(case)
        with pytest.raises(mx.MXNetError, match=f"({named})( is |=| has ).*, but "):
            call(case, x)
        with pytest.raises(mx.MXNetError, match=named):
            call(case, mx.sym.var("x"), mx.sym).infer_shape(x=tuple(case["shape"]))
