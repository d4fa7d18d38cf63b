"""Whole networks in PyTorch, in its better layout. A step takes and gives NumPy arrays."""

from __future__ import annotations

import timeit

import numpy as np
import torch
from case import Case, Timed
from networks import store
from networks.translate import module_of
from torch.fx.experimental.optimization import fuse


def _in_layout(case: Case, channels_last: bool, compiled: bool) -> Timed:
    module = module_of(case)
    first_weight = next(each for each in module.parameters() if each.ndim == 4)
    if not case.train:
        module = fuse(module, inplace=True, no_trace=True)  # BatchNorm into the convolutions
    if channels_last:
        module.to(memory_format=torch.channels_last)
    images = store.images(case, channels_last)
    lower = case.dtype == "bfloat16"
    if lower and not case.train and not compiled:  # or autocast casts them in every call
        for each in module.modules():
            if isinstance(each, torch.nn.modules.conv._ConvNd | torch.nn.Linear):
                each.bfloat16()
    forward = torch.compile(module, dynamic=False) if compiled else module

    def outputs() -> list[torch.Tensor]:
        x = torch.from_numpy(images)
        with torch.autocast("cpu", enabled=lower):
            return [y.float() for y in forward(x.movedim(-1, 1) if channels_last else x)]

    @torch.inference_mode()
    def predict() -> list[np.ndarray]:
        return [y.numpy() for y in outputs()]

    if not case.train:
        return Timed(predict, results=predict)
    optimizer = torch.optim.SGD(
        module.parameters(),
        store.LEARNING_RATE,
        store.MOMENTUM,
        weight_decay=store.WEIGHT_DECAY,
        fused=True,
    )

    def train() -> np.ndarray:
        optimizer.zero_grad()
        loss = sum(y.square().mean() for y in outputs())
        loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    return Timed(train, results=lambda: [train(), first_weight.grad.numpy()])


def prepare(case: Case, compiled: bool = False) -> Timed:
    if compiled:  # the compiler makes convolutions channels-last, whatever it is given
        torch.compiler.reset()
        return _in_layout(case, True, compiled)
    layouts = (_in_layout(case, channels_last, compiled) for channels_last in (True, False))
    repeats = 2 if case.train else 4
    return min(layouts, key=lambda timed: min(timeit.repeat(timed.step, number=1, repeat=repeats)))
