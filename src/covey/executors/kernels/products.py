"""The three products of a linear layer with a weight for each client.

x is [clients, rows, in], the weight [clients, out, in], and a gradient [clients, rows, out].
"""

from __future__ import annotations

from ctypes import c_float, c_long, c_void_p
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from covey.executors.kernels.compiler import library

FEW_ROWS = 64


def _packed(stack: Tensor) -> Tensor:
    """Make each client's matrix contiguous. The clients may lie at any distance."""
    return stack if stack.stride()[1:] == (stack.shape[2], 1) else stack.contiguous()


class Products:
    """Uses the C kernel for few rows of fp32 on a CPU, and otherwise torch."""

    @cached_property
    def _kernel(self) -> Any:
        if kernel := library("products.c"):
            stack = [c_void_p, c_long]
            kernel.dots.argtypes = [*[c_long] * 4, *stack * 4]
            kernel.sums.argtypes = [*[c_long] * 4, *stack, c_long, c_long, *stack * 3]
            kernel.sums.argtypes += [c_float] * 3 + [c_long]
        return kernel

    def _suits(self, rows: Tensor, weight: Tensor) -> bool:
        fp32 = rows.dtype is weight.dtype is torch.float32
        return fp32 and rows.is_cpu and 0 < rows.shape[1] <= FEW_ROWS and bool(self._kernel)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return x · weightᵀ + bias."""
        if not self._suits(x, weight) or x.shape[2] != weight.shape[2]:
            return x.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(x, weight.mT)
        x, weight = _packed(x), _packed(weight)
        if bias is not None:
            bias = (bias if bias.stride(1) == 1 else bias.contiguous()).float()
        (clients, rows, inputs), outputs = x.shape, weight.shape[1]
        y = x.new_empty(clients, rows, outputs)
        self._kernel.dots(
            *(clients, rows, outputs, inputs, *_at(x), *_at(weight), *_at(bias)),
            *(y.data_ptr(), torch.get_num_threads()),
        )
        return y

    def backward(self, gradient: Tensor, weight: Tensor) -> Tensor:
        """Return gradient · weight."""
        if not self._suits(gradient, weight):
            return gradient.bmm(weight)
        gradient, weight = _packed(gradient), _packed(weight)
        (clients, rows, outputs), inputs = gradient.shape, weight.shape[2]
        below = gradient.new_empty(clients, rows, inputs)
        self._kernel.sums(
            *(clients, rows, inputs, outputs, *_at(gradient), outputs, 1, *_at(weight)),
            *(*_at(below), None, 0, 1.0, 0.0, 0.0, torch.get_num_threads()),
        )
        return below

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        x: Tensor,
        alpha: float,
        beta: float = 1.0,
        other: Tensor | None = None,
        gamma: float = 0.0,
    ) -> Tensor:
        """Set the packed weight to alpha · gradientᵀ · x + beta · weight + gamma · other."""
        if not self._suits(x, weight) or (other is not None and other.dtype is not x.dtype):
            weight.baddbmm_(gradient.mT, x, alpha=alpha, beta=beta)
            return weight if other is None else weight.add_(other, alpha=gamma)
        gradient, x = _packed(gradient), _packed(x)
        other = None if other is None else _packed(other)
        clients, outputs, inputs = weight.shape
        self._kernel.sums(
            *(clients, outputs, inputs, x.shape[1], *_at(gradient), 1, outputs, *_at(x)),
            *(*_at(weight), *_at(other), alpha, beta, gamma, torch.get_num_threads()),
        )
        return weight


def _at(stack: Tensor | None) -> tuple[int | None, int]:
    return (None, 0) if stack is None else (stack.data_ptr(), stack.stride(0))
