"""A convolution with the 2 × 2 max-pool and ReLU after it, as one differentiable step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey.executors.kernels.compiler import Library, library, packed

MAX_PATCH = 1024
"""Beyond this many inputs to a filter, oneDNN is as fast."""


def kernel_for(image: Sequence[int], weight: Sequence[int], relu: bool) -> Library | None:
    """Build the kernel for images [C, H, W] and weights [O, C, KH, KW], if that pays."""
    (channels, height, width), (filters, _, rows, columns) = image, weight
    if channels * rows * columns > MAX_PATCH or height <= rows or width <= columns:
        return None
    sizes = {"H": height, "W": width, "C": channels, "KH": rows, "KW": columns, "O": filters}
    return library("pooled_conv.c", **sizes, RELU=int(relu))


class PooledConv(torch.autograd.Function):
    """Takes and gives [clients, batch, height, width, channels]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel: Library
    ) -> Tensor:
        x, weight, bias = packed(x), packed(weight), None if bias is None else packed(bias)
        (clients, batch, height, width, _), (filters, _, rows, columns) = x.shape, weight.shape[1:]
        y = x.new_empty(
            clients, batch, (height - rows + 1) // 2, (width - columns + 1) // 2, filters
        )
        winners = torch.empty(y.shape, dtype=torch.int32)
        given = (
            x,
            x.stride(0),
            weight,
            weight.stride(0),
            bias,
            0 if bias is None else bias.stride(0),
        )
        kernel.call("forward", clients, batch, *given, y, winners)
        ctx.save_for_backward(x, weight, winners)
        ctx.kernel = kernel
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, winners = ctx.saved_tensors
        gradient = gradient.contiguous()
        below = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        of_weight, of_bias = x.new_empty(weight.shape), x.new_empty(weight.shape[:2])
        given = (x, x.stride(0), weight, weight.stride(0), gradient, winners)
        ctx.kernel.call("backward", *x.shape[:2], *given, below, of_weight, of_bias)
        return below, of_weight, of_bias if ctx.needs_input_grad[2] else None, None
