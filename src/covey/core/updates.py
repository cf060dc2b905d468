"""The updates of a group of clients, which need not be written out to be summed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from covey.core.tensors import choose, per_client, surely_all, wide


class Change(Protocol):
    """How one tensor changed on each client of a group, in whatever form the executor has it."""

    def dense(self) -> Tensor:
        """Write it out, as [clients, ...] in fp32 or wider. The caller leaves it unchanged."""

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add the clients' changes, each times its weight, to the contiguous `total`."""

    def square_norms(self) -> Tensor:
        """Return each client's squared norm."""

    def finite(self) -> Tensor:
        """Tell for each client whether all entries are finite."""

    def only(self, flags: Tensor) -> Change:
        """Return the change with zeros, not NaN, for the clients whose flag is unset."""


@dataclass(frozen=True)
class Dense:
    """A change that is written out."""

    values: Tensor  # [clients, ...]

    def dense(self) -> Tensor:
        return self.values.to(wide(self.values.dtype))

    def _rows(self) -> Tensor:
        return self.dense().reshape(len(self.values), -1)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        rows = self._rows()
        total.view(1, -1).addmm_(weights.to(total.dtype)[None], rows.to(total.dtype))

    def square_norms(self) -> Tensor:
        squares: Tensor = torch.linalg.vector_norm(self._rows(), dim=1).double().square()
        return squares

    def finite(self) -> Tensor:
        return self._rows().sum(1).isfinite()  # One pass: a sum is finite only if its terms are.

    def only(self, flags: Tensor) -> Dense:
        return Dense(choose(flags, self.values, 0.0))


class Updates(Mapping[str, Tensor]):
    """Maps each name to its [clients, ...] changes, which are written out only when asked for."""

    def __init__(
        self, changes: Mapping[str, Change | Tensor], factors: Tensor | None = None
    ) -> None:
        self._changes = {
            name: Dense(change) if isinstance(change, Tensor) else change
            for name, change in changes.items()
        }
        self._factors = factors

    def __getitem__(self, name: str) -> Tensor:
        values = self._changes[name].dense()
        return values if self._factors is None else values * per_client(self._factors, values)

    def __contains__(self, name: object) -> bool:
        return name in self._changes

    def __iter__(self) -> Iterator[str]:
        return iter(self._changes)

    def __len__(self) -> int:
        return len(self._changes)

    def scaled(self, factors: Tensor) -> Updates:
        """Multiply each client's update by its factor. This costs no pass over the updates."""
        return Updates(self._changes, factors if self._factors is None else self._factors * factors)

    def norms(self) -> Tensor:
        """Return the norm of each client's whole update."""
        squares = [change.square_norms().double() for change in self._changes.values()]
        norms = torch.stack(squares).sum(0).sqrt()
        return norms if self._factors is None else norms * self._factors.abs()

    def finite(self) -> list[Tensor]:
        """Return flags for each client that are all set if its update is finite."""
        flags = [change.finite() for change in self._changes.values()]
        return flags if self._factors is None else [*flags, self._factors.isfinite()]

    def only(self, flags: Tensor) -> Updates:
        """Put zeros for the clients whose flag is unset."""
        if surely_all(flags):
            return self
        changes = {name: change.only(flags) for name, change in self._changes.items()}
        return Updates(changes, None if self._factors is None else self._factors.where(flags, 0))

    def without(self, names: frozenset[str]) -> Updates:
        """Leave some tensors out."""
        kept = {name: change for name, change in self._changes.items() if name not in names}
        return Updates(kept, self._factors)

    def add_to(self, name: str, total: Tensor, weights: Tensor) -> None:
        """Add the weighted sum of one tensor's changes to `total`."""
        weights = weights if self._factors is None else weights * self._factors
        self._changes[name].add_to(total, weights.to(total.dtype))
