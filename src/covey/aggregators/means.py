"""Weighted means, which are summed as the updates come. The plain mean is the base class."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from covey.core.parts import Aggregator, Work


class BySamples(Aggregator):
    """Weighs a client by its samples."""

    def weigh(self, work: Work) -> Tensor:
        return work.sizes


@dataclass
class Dga(Aggregator):
    """Dynamic gradient aggregation (Dimitriadis et al. 2020): weights of exp(−beta · loss)."""

    beta: float
    logarithmic = True

    def weigh(self, work: Work) -> Tensor:
        return -self.beta * work.loss
