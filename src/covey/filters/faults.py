"""Simulated faulty clients, to try the robust aggregators on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from covey.core.data import Batch
from covey.core.parts import Filter, Message, State, Work
from covey.core.seeds import Seeds
from covey.core.tensors import per_client, upload
from covey.filters.privacy import client_noise

Flags = NDArray[np.bool_]


def faulty_clients(clients: int, fraction: float, seeds: Seeds) -> Flags:
    """Draw the clients that are faulty for the whole run."""
    return seeds.numpy("faults").permutation(clients) < math.floor(fraction * clients + 0.5)


@dataclass
class Scale(Filter):
    """Faulty clients send their update times `factor`."""

    faulty: Flags
    factor: float
    dense = False

    def send(self, message: Message, work: Work, state: State) -> Message:
        factors = upload(np.where(self.faulty[work.clients], self.factor, 1.0), work.loss.device)
        return message.replace(message.update.scaled(factors))


@dataclass
class Randomize(Filter):
    """Faulty clients send Gaussian noise."""

    faulty: Flags
    std: float

    def send(self, message: Message, work: Work, state: State) -> Message:
        if not self.faulty[work.clients].any():
            return message
        flags = upload(self.faulty[work.clients], work.loss.device)
        update = {
            name: torch.where(
                per_client(flags, v), self.std * client_noise(v, work, "fault", name), v
            )
            for name, v in message.update.items()
        }
        return message.replace(update)


def flipped(batch: Batch, classes: int) -> Batch:
    """Give class c the label classes − 1 − c."""
    assert batch.targets is not None
    return replace(
        batch, targets=torch.where(batch.targets < 0, batch.targets, classes - 1 - batch.targets)
    )
