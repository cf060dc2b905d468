"""Weights of linear layers that plain SGD updates without their gradient ever existing.

A step adds −lr · (output gradient)ᵀ · (input), so the backward pass only notes those two.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from covey.core.tensors import choose, per_client
from covey.core.updates import Change, Dense
from covey.executors.kernels.products import Products

Rate = float | Tensor
"""One for all clients, or [clients, 1]."""


def low_rank_pays(shape: torch.Size, rows: int, dense: bool) -> bool:
    """Tell whether a client's `rows` outer products cost less than a weight of its own."""
    return rows * sum(shape) * (2 if dense else 1) <= shape.numel()


class Weight:
    """The base class: a weight for each client, and the products noted since the last step."""

    def __init__(self, products: Products) -> None:
        self.products = products
        self.noted: list[tuple[slice, Tensor, Tensor]] = []

    def forward(self, clients: slice, x: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def backward(self, clients: slice, gradient: Tensor) -> Tensor:
        raise NotImplementedError

    def step(self, active: int, rate: Rate) -> None:
        """Apply what was noted. The first `active` clients took part."""
        raise NotImplementedError

    def change(self) -> Change:
        """Return y − x. The weight can't be used afterwards."""
        raise NotImplementedError


@dataclass(frozen=True)
class Linear:
    """Some clients' part of a `Weight`, as a layer."""

    weight: Weight
    clients: slice
    anchor: Tensor
    """Requires a gradient, so that the backward pass comes here."""

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = _Noting.apply(x, bias, self.anchor, self)
        return y


class _Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, _: Tensor, layer: Linear) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer.weight.forward(layer.clients, x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, clients = ctx.layer.weight, ctx.layer.clients
        weight.noted.append((clients, gradient, ctx.saved_tensors[0]))
        to_input, to_bias = ctx.needs_input_grad[:2]
        below = weight.backward(clients, gradient) if to_input else None
        return below, gradient.sum(1) if to_bias else None, None, None


class InPlace(Weight):
    """Each client has its weight, and the product is added straight into it.

    The rest of the gradient is `decay` · w − `target`, which covers weight decay, FedProx's pull
    and SCAFFOLD's shift.
    """

    def __init__(
        self, products: Products, start: Tensor, memory: Tensor, decay: float, target: Tensor | None
    ) -> None:
        super().__init__(products)
        self.start, self.values = start, memory.copy_(start)
        self.decay, self.target = decay, target

    def forward(self, clients: slice, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.products.forward(x, self.values[clients], bias)

    def backward(self, clients: slice, gradient: Tensor) -> Tensor:
        return self.products.backward(gradient, self.values[clients])

    def step(self, active: int, rate: Rate) -> None:
        noted, self.noted = self.noted, []
        values, target = self.values[:active], None if self.target is None else self.target[:active]
        if isinstance(rate, float) and noted[0][0] == slice(0, active):  # All in one pass.
            _, gradient, x = noted.pop(0)
            self.products.update(values, gradient, x, -rate, 1 - rate * self.decay, target, rate)
        else:
            each = rate if isinstance(rate, float) else rate[..., None]
            if self.decay:
                values.mul_(1 - each * self.decay)
            if target is not None:
                values.add_(target * each)
        for clients, gradient, x in noted:
            if isinstance(rate, float):
                self.products.update(self.values[clients], gradient, x, -rate)
            else:
                self.products.update(self.values[clients], gradient * rate[clients, None], x, -1.0)

    def change(self) -> Change:
        return Dense(self.values.sub_(self.start))


@dataclass(frozen=True)
class Factors:
    """A change that is `slopes`ᵀ · `inputs` for each client."""

    slopes: Tensor  # [clients, rank, out]
    inputs: Tensor  # [clients, rank, in]

    def dense(self) -> Tensor:
        return self.slopes.mT.bmm(self.inputs)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        slopes = (self.slopes * per_client(weights, self.slopes)).flatten(0, 1)
        total.addmm_(slopes.T.to(total.dtype), self.inputs.flatten(0, 1).to(total.dtype))

    def square_norms(self) -> Tensor:
        # In float64: the terms can cancel, and privacy rests on this norm.
        slopes, inputs = self.slopes.double(), self.inputs.double()
        return (slopes.bmm(slopes.mT) * inputs.bmm(inputs.mT)).sum((1, 2)).clamp(min=0)

    def finite(self) -> Tensor:
        return (self.slopes.abs().sum((1, 2)) * self.inputs.sum((1, 2))).isfinite()

    def only(self, flags: Tensor) -> Factors:
        return Factors(choose(flags, self.slopes, 0.0), choose(flags, self.inputs, 0.0))


class LowRank(Weight):
    """All clients share one weight, and each keeps its steps as outer products."""

    def __init__(self, products: Products, shared: Tensor, factors: Factors, pull: float) -> None:
        super().__init__(products)
        self.shared, self.factors, self.pull = shared, factors, pull
        self._filled = np.zeros(len(factors.slopes), np.int64)
        self._rank = 0

    def _so_far(self, clients: slice) -> tuple[Tensor, Tensor]:
        return self.factors.slopes[clients, : self._rank], self.factors.inputs[clients, : self._rank]

    def forward(self, clients: slice, x: Tensor, bias: Tensor | None) -> Tensor:
        y = functional.linear(x.contiguous(), self.shared)
        if self._rank:
            slopes, inputs = self._so_far(clients)
            y += self.products.backward(self.products.forward(x, inputs), slopes)
        return y if bias is None else y.add_(bias[:, None])

    def backward(self, clients: slice, gradient: Tensor) -> Tensor:
        below = gradient @ self.shared
        if self._rank:
            slopes, inputs = self._so_far(clients)
            below += self.products.backward(self.products.forward(gradient, slopes), inputs)
        return below

    def step(self, active: int, rate: Rate) -> None:
        if self.pull:
            each = rate if isinstance(rate, float) else rate[..., None]
            self._so_far(slice(active))[0].mul_(1 - each * self.pull)
        for clients, gradient, x in self.noted:
            first = int(self._filled[clients].max())
            place = (clients, slice(first, first + x.shape[1]))
            each = rate if isinstance(rate, float) else rate[clients, None]
            torch.mul(gradient, -each, out=self.factors.slopes[place])
            self.factors.inputs[place] = x
            self._filled[clients] = first + x.shape[1]
        self.noted, self._rank = [], int(self._filled.max())

    def change(self) -> Change:
        return Factors(*self._so_far(slice(None)))
