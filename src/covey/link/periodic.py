"""The exchange of `local_sgd` for one client in each `model` group."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from covey.config.algorithms import OuterConfig
from covey.core.stepper import is_moment, of_names, outer_move
from covey.core.tensors import wide
from covey.dist.exchange import Exchange
from covey.dist.sharded import local
from covey.errors import TrainingError
from covey.link.holding import Holding
from covey.optim.outer import outer_for

log = logging.getLogger("covey")


class Periodic:
    """`within` joins the processes of one client."""

    def __init__(
        self,
        holding: Holding,
        within: Exchange,
        optimizer: torch.optim.Optimizer,
        outer: OuterConfig,
        moments: bool,
    ) -> None:
        self._holding, self._within, self._optimizer = holding, within, optimizer
        self._outer, self._rate, self._moments = outer_for(outer), outer.lr, moments
        self._names = (*holding.network.trainable, *holding.network.buffers)
        self.state = {f"start/{name}": holding.tensor(name).clone() for name in self._names}
        """The model at the last exchange, and the outer optimizer's slots."""

    def forget_others(self) -> None:
        """Free what is kept for blocks that this client doesn't hold."""
        held = {name for names in self._holding.held(self._names).values() for name in names}
        self.state = of_names(self.state, held)

    def _moments_of(self, names: list[str]) -> list[Tensor]:
        parameters = (self._holding.network.parameters[name] for name in names if self._moments)
        return [
            local(value)
            for parameter in parameters
            for slot, value in sorted(self._optimizer.state.get(parameter, {}).items())
            if isinstance(value, Tensor) and is_moment(slot, value, parameter.shape)
        ]

    def exchange(self) -> None:
        """Mix the updates, apply the outer optimizer, and start the next round from the result."""
        holding, exchange = self._holding, self._holding.exchange
        groups = holding.held(holding.network.trainable)
        sums = [
            holding.tensor(name).sum(dtype=torch.float64)
            for names in groups.values()
            for name in names
        ]
        failed = (~torch.stack(sums).isfinite().all()).long()
        self._within.maximum([failed])
        sound = not failed
        if not any(exchange.gather(sound)):
            raise TrainingError("The update of every client was non-finite (NaN or infinite).")
        if not sound:
            log.warning(
                "Client %d is left out of this exchange: its update is non-finite.", exchange.rank
            )
        for ranks, names in groups.items():
            starts = {name: self.state[f"start/{name}"] for name in names}
            changes = {n: holding.tensor(n).to(wide(x.dtype)).sub_(x) for n, x in starts.items()}
            moments, count = self._moments_of(names), torch.tensor(float(sound))
            for tensor in () if sound else (*changes.values(), *moments):
                tensor.zero_()
            exchange.sum([*changes.values(), *moments, count], ranks)
            for moment in moments:
                moment /= max(float(count), 1)
            for name, start in starts.items():
                if count:
                    move = outer_move(self._outer, self.state, name, changes[name].div_(count))
                    start.add_(move, alpha=self._rate)
                holding.tensor(name).copy_(start)
        for parameter in () if sound or self._moments else holding.network.parameters.values():
            self._optimizer.state.pop(parameter, None)  # Its moments are no longer finite either.
        before = {
            n: self.state[f"start/{n}"]
            for ns in holding.held(holding.network.buffers).values()
            for n in ns
        }
        holding.mix_buffers(sound, before)
        for name, start in before.items():
            start.copy_(holding.tensor(name))
        holding.share_out()
