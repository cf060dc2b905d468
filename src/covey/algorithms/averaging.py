"""The algorithms that send Δ as it is. FedAvg itself is the base class."""

from __future__ import annotations

from dataclasses import dataclass

from covey.core.job import GradientTerm
from covey.core.parts import Algorithm, State


@dataclass
class FedProx(Algorithm):
    """Li et al. 2020: each client minimises its loss plus `mu`/2 · ‖w − x‖²."""

    mu: float

    def gradient_term(self, state: State) -> GradientTerm:
        return GradientTerm(pull=self.mu)


class LocalSgd(Algorithm):
    """Stich 2019, and with a Nesterov outer optimizer DiLoCo (Douillard et al. 2023)."""

    weights = "uniform"
    keeps_optimizer = True


class SyncSgd(Algorithm):
    """Data parallelism. The update is a gradient, and the engine keeps one optimizer for all."""

    weights = "uniform"
