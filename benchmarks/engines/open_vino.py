"""OpenVINO, for inference on whole networks."""

from __future__ import annotations

import os
import sys

import numpy as np
import openvino
from case import Case, Timed, Unsupported
from networks import store

VERSION = f"OpenVINO {openvino.__version__.partition('-')[0]}"


def prepare(case: Case) -> Timed:
    if case.train:
        raise Unsupported
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"]),
        # Left to itself, it picks bfloat16 on a processor that has it.
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[case.dtype],
    }
    path = store.make(store.onnx_file(case), sys.executable, "translate", case)
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    images = store.images(case)

    def step() -> list[np.ndarray]:
        return list(request.infer(images, share_inputs=True).values())

    return Timed(step, results=step)
