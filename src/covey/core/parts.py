"""The classes that algorithms, aggregators, filters and outer optimizers extend.

All are arithmetic on tensors with a leading client axis. None sees a process or an executor, and
none keeps anything on `self` that changes: what must last is in `State`, which is checkpointed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from covey.core.feed import Feed
from covey.core.job import GradientTerm
from covey.core.seeds import Seeds
from covey.core.tensors import Floats, Ints, Tensors
from covey.core.updates import Updates


@dataclass(frozen=True)
class Work:
    """What a group of clients did in a round. The tensors are float64, of shape [clients]."""

    round: int
    clients: Ints
    """Their numbers, in the data's order."""
    sizes: Tensor
    """The samples that each has."""
    steps: Tensor
    reach: Tensor
    """How far the steps would move along a constant gradient of 1: steps × lr for plain SGD."""
    loss: Tensor
    """Each one's mean training loss."""
    start: Tensors
    """[clients, ...]: the model that each started from."""
    seeds: Seeds
    feed: Feed | None = None
    step: int = 0
    """Counts the exchanges within a round, of which `sync_sgd` has several. It keys noise."""


@dataclass(frozen=True)
class State:
    """What a part keeps between rounds: for each of its slots, tensors like the parameters.

    All start at zero. To change a slot, assign new tensors to it.
    """

    client: dict[str, Tensors] = field(default_factory=dict)
    """[clients, ...]. A client that is left out of the round keeps what it had."""
    shared: dict[str, Tensors] = field(default_factory=dict)
    """No client axis. Only `receive` may change it."""


@dataclass(frozen=True)
class Message:
    """What a group of clients sends. Every tensor has a leading client axis."""

    update: Updates
    """Δ for each parameter. Under `sync_sgd`, the gradient."""
    weight: Tensor
    averaged: Tensors = field(default_factory=dict)
    """Further tensors, under any names, to be averaged with the weights."""
    summed: Tensors = field(default_factory=dict)
    """Further tensors, to be summed with no weights."""
    bytes: Tensor | None = None
    """The size of `update` as sent, if it is compressed."""
    dropped: Tensors = field(default_factory=dict)
    """For each reason to leave clients out of the round, which ones."""
    notes: Tensors = field(default_factory=dict)
    """Figures for `clients.jsonl`. Their means go to `metrics.jsonl`."""

    def replace(self, update: Tensors | None = None, **changes: Any) -> Message:
        """Return a copy with some fields changed. `update` may be a plain dict."""
        if update is not None:
            changes["update"] = update if isinstance(update, Updates) else Updates(update)
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Total:
    """The weighted sum of a cohort's updates, which is next divided by the weights."""

    round: int
    step: int
    sums: Tensors
    weights: Tensors
    """Each broadcasts against its sum. Where it is 0, the model stays as it is."""
    seeds: Seeds


@dataclass(frozen=True)
class Mixed:
    """What a cohort sent, combined. Nothing has a client axis."""

    update: Tensors
    averaged: Tensors
    summed: Tensors
    population: int
    """How many clients have data, in or out of the cohort."""


class Filter:
    """Changes what clients send, and the sum of it. This base class changes nothing."""

    client_state: tuple[str, ...] = ()
    """The slots of `State.client`."""
    dense: bool = True
    """False promises that `send` only takes norms of the updates and scales them: that is fast."""

    def send(self, message: Message, work: Work, state: State) -> Message:
        """Return what the clients send instead."""
        return message

    def on_total(self, total: Total) -> Total:
        """Return the sum to use instead. Only a weighted mean on a star has one."""
        return total


class Algorithm:
    """Turns local steps into an update of the model. This base class is FedAvg."""

    client_state: tuple[str, ...] = ()
    """The slots of `State.client`."""
    shared_state: tuple[str, ...] = ()
    """The slots of `State.shared`."""
    weights: Literal["samples", "uniform"] = "samples"
    """The weights on a star, unless `aggregate` sets them."""
    keeps_optimizer: bool = False
    """Whether a client's optimizer state lasts from round to round."""

    def gradient_term(self, state: State) -> GradientTerm:
        """Return what the clients add to each gradient."""
        return GradientTerm()

    def send(self, message: Message, work: Work, state: State) -> Message:
        """Return what the clients send, given a message with their Δ."""
        return message

    def receive(self, mixed: Mixed, state: State) -> Tensors:
        """Return the update that `outer` applies."""
        return mixed.update


class Aggregator:
    """Combines a cohort's updates. This base class is their plain mean.

    A subclass that only weighs keeps no update longer than it takes to add it. One that
    overrides `combine` gets them all at once.
    """

    logarithmic: bool = False
    """Whether `weigh` gives the logarithms of the weights."""

    def weigh(self, work: Work) -> Tensor:
        """Return each client's weight, at any scale."""
        return torch.ones_like(work.sizes)

    def combine(self, updates: Tensors, buffers: Tensors, weights: Tensor) -> Tensors:
        """Combine the [clients, ...] changes of parameters and of floating-point buffers.

        The clients are in the data's order, and their weights add up to 1. The result has every
        name of both.
        """
        return {
            name: torch.tensordot(weights.to(values.dtype), values, 1)
            for name, values in {**updates, **buffers}.items()
        }


def gathers(aggregator: Aggregator) -> bool:
    """Tell whether an aggregator needs all updates at once."""
    return type(aggregator).combine is not Aggregator.combine


class Outer(Protocol):
    """An optimizer that takes Δ for minus its gradient, entry by entry."""

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of what it keeps for each tensor."""

    def start(self, like: Tensor) -> Mapping[str, Tensor]:
        """Return the first state of a tensor: in each slot, a tensor of the same shape and type."""

    def step(self, update: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        """Return the move at a learning rate of 1, and the new state. It changes no argument."""


class Schedule(Protocol):
    """A learning rate as a function of the run's progress."""

    @property
    def lr(self) -> float:
        """The rate that it is built around."""

    def rates(self, progress: Floats) -> Floats:
        """Give the rate after so many rounds, fractions included."""
