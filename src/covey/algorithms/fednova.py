"""FedNova: Wang et al. 2020."""

from __future__ import annotations

import torch

from covey.core.parts import Algorithm, Message, Mixed, State, Work
from covey.core.tensors import Tensors


class FedNova(Algorithm):
    """Averages Δᵢ / ‖aᵢ‖₁, and multiplies by the average ‖aᵢ‖₁, so long clients don't dominate.

    `Work.reach` is lr·‖aᵢ‖₁, which with momentum ρ is lr·(τ − ρ(1 − ρ^τ)/(1 − ρ))/(1 − ρ).
    """

    def send(self, message: Message, work: Work, state: State) -> Message:
        direction = message.update.scaled(torch.where(work.reach > 0, 1 / work.reach, 0))
        return message.replace(direction, averaged={"reach": work.reach.float()})

    def receive(self, mixed: Mixed, state: State) -> Tensors:
        return {name: mixed.averaged["reach"] * value for name, value in mixed.update.items()}
