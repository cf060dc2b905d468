"""A convolution with the 2 × 2 max-pool and ReLU after it, as one differentiable step."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_long, c_void_p
from typing import Any

import torch
from torch import Tensor

from covey.executors.kernels.compiler import library

MAX_PATCH = 1024
"""Beyond this many inputs to a filter, oneDNN is as fast."""


def kernel_for(image: Sequence[int], weight: Sequence[int], relu: bool) -> Any:
    """Build the kernel for images [C, H, W] and weights [O, C, KH, KW], if that pays."""
    (channels, height, width), (filters, _, rows, columns) = image, weight
    if channels * rows * columns > MAX_PATCH or height <= rows or width <= columns:
        return None
    sizes = {"H": height, "W": width, "C": channels, "KH": rows, "KW": columns, "O": filters}
    if kernel := library("pooled_conv.c", **sizes, RELU=int(relu)):
        start: list[Any] = [c_long, c_long, *[c_void_p, c_long] * 2]
        kernel.forward.argtypes = [*start, c_void_p, c_long, c_void_p, c_void_p, c_long]
        kernel.backward.argtypes = [*start, *[c_void_p] * 5, c_long]
    return kernel


def _packed(stack: Tensor) -> Tensor:
    return stack if stack[0].is_contiguous() else stack.contiguous()


class PooledConv(torch.autograd.Function):
    """Takes and gives [clients, batch, height, width, channels]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel: Any) -> Tensor:
        x, weight, bias = _packed(x), _packed(weight), None if bias is None else _packed(bias)
        (clients, batch, height, width, _), (filters, _, rows, columns) = x.shape, weight.shape[1:]
        y = x.new_empty(
            clients, batch, (height - rows + 1) // 2, (width - columns + 1) // 2, filters
        )
        winners = torch.empty(y.shape, dtype=torch.int32)
        kernel.forward(
            *(clients, batch, x.data_ptr(), x.stride(0), weight.data_ptr(), weight.stride(0)),
            *((None, 0) if bias is None else (bias.data_ptr(), bias.stride(0))),
            *(y.data_ptr(), winners.data_ptr(), torch.get_num_threads()),
        )
        ctx.save_for_backward(x, weight, winners)
        ctx.kernel = kernel
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, winners = ctx.saved_tensors
        gradient = gradient.contiguous()
        below = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        of_weight, of_bias = x.new_empty(weight.shape), x.new_empty(weight.shape[:2])
        ctx.kernel.backward(
            *(*x.shape[:2], x.data_ptr(), x.stride(0), weight.data_ptr(), weight.stride(0)),
            *(gradient.data_ptr(), winners.data_ptr(), None if below is None else below.data_ptr()),
            *(of_weight.data_ptr(), of_bias.data_ptr(), torch.get_num_threads()),
        )
        return below, of_weight, of_bias if ctx.needs_input_grad[2] else None, None
