"""One job of the stacked executor: the group's weights, and its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core.data import Batch
from covey.core.job import Job, Trained
from covey.core.losses import Separable
from covey.core.network import Network
from covey.core.seeds import seed_layers
from covey.core.tensors import size_in_bytes, upload
from covey.core.updates import Change, Updates
from covey.executors.stacked import weights
from covey.executors.stacked.flat import Flat, Rule
from covey.executors.stacked.program import Program, Values
from covey.executors.stacked.trace import Unstackable
from covey.executors.workspace import Workspace

READ_BYTES = 2 << 20


@dataclass(frozen=True)
class Tools:
    """What lasts from job to job."""

    network: Network
    rule: Rule
    workspace: Workspace
    program: Callable[[Job, Batch], Program]
    """Gives the program for one client's batch."""


class _Seed(torch.autograd.Function):
    """A scalar whose gradient with respect to `output` is `slope`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return output.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.slope, None


class Stack:
    """Trains a job, or with `only_gradients` finds the gradients of its one step.

    If `may_pad` allows it for the program, short batches are padded and masked out of the loss.
    Otherwise each stretch of clients with equal batches has a pass of its own, which is right for
    any model: BatchNorm, one that mixes samples, or a loss that can't be split.
    """

    def __init__(
        self, job: Job, tools: Tools, may_pad: Callable[[Program], bool], only_gradients: bool
    ) -> None:
        self.job, self.tools, self.only_gradients = job, tools, only_gradients
        network, feed = tools.network, job.feed
        self._width = feed.positions.shape[2]
        self._opening = next(feed.stacked([(0, 1)]))
        self._block = max(1, READ_BYTES // size_in_bytes(self._opening.tensors()))
        self._ahead: weights.Ahead | None = None
        self._programs = {self._width: tools.program(job, self._opening.map(lambda t: t[0, 0]))}
        self._main = self._programs[self._width]
        self._padded = may_pad(self._main)
        tools.workspace.begin()
        reached = [name for name in job.trained if name in self._main.trace.reached]
        self._fused = {name: weight for name in reached if (weight := self._fuse(name))}
        explicit = [name for name in reached if name not in self._fused]
        self._flat = Flat(job, explicit, tools.rule, tools.workspace)
        self._buffers = {
            name: job.start[name].clone(memory_format=torch.contiguous_format)
            for name in network.buffers
            if name in job.start
        }
        self._anchor = torch.zeros((), requires_grad=True)
        self._bound: dict[tuple[int, int, int], tuple[Values, list[Tensor]]] = {}

        counts = feed.counts  # [clients, batches]
        by_step = np.add.reduceat(counts, np.arange(0, counts.shape[1], feed.accumulate), axis=1)
        totals = by_step.repeat(feed.accumulate, 1)[:, : counts.shape[1]]
        dtype, device = self._flat.values.dtype, network.device
        self._shares = upload((counts / np.maximum(totals, 1)).T, device).to(dtype)
        self._counts = upload(counts.T, device)
        self._losses = torch.zeros_like(self._shares)
        self._scale = None
        if job.loss_scale is not None:
            self._scale = torch.full((len(feed),), job.loss_scale, dtype=dtype, device=device)

    def _fuse(self, name: str) -> weights.Weight | None:
        job, tools = self.job, self.tools
        plain = tools.rule.fusable or self.only_gradients
        if name not in self._main.linear or not plain or tools.network.precision != torch.float32:
            return None
        start, pull = job.start[name], job.term.pull
        decay = 0.0 if self.only_gradients else tools.rule.decay(name)
        rank = self._main.linear[name] * job.feed.counts.shape[1]
        alike = start.stride(0) == 0 or len(start) == 1
        small = weights.low_rank_pays(start.shape[1:], rank, job.dense)
        if alike and small and not decay and job.term.shift is None:
            factors = (
                tools.workspace.take(f"{side}/{name}", (len(start), rank, size), start).zero_()
                for side, size in zip(("slopes", "inputs"), start.shape[1:], strict=True)
            )
            return weights.LowRank(start[0], weights.Factors(*factors), pull)
        if self.only_gradients:
            return None
        target = None
        if pull:
            target = (pull * start[:1] if alike else pull * start).expand_as(start)
        if job.term.shift is not None:
            shift = job.term.shift[name]
            target = -shift if target is None else target - shift
        memory = tools.workspace.take(f"weight/{name}", start.shape, start)
        # The Gram matrix grows with the square of a block, so only narrow batches gain.
        steps = min(start.shape[1:]) // 4 // self._main.linear[name]
        simple = not decay and target is None and job.feed.accumulate == 1
        if (
            name in self._main.first
            and simple
            and start.is_cpu
            and min(steps, job.feed.counts.shape[1]) > 1
        ):
            self._block, self._ahead = steps, weights.Ahead(start, memory)
            return self._ahead
        return weights.InPlace(start, memory, decay + pull, target)

    def _batches(self) -> Iterator[list[Tensor]]:
        """Yield each batch as [clients, width, ...]. Several are read at once."""
        feed, first = self.job.feed, 0 if self._ahead else 1
        if first:
            yield [tensor[:, 0] for tensor in self._opening.tensors()]
        starts = range(first, feed.counts.shape[1], self._block)
        for block in feed.stacked([(start, start + self._block) for start in starts]):
            if self._ahead:
                self._ahead.look_at(block.tensors()[0])
            yield from map(list, zip(*(t.unbind(1) for t in block.tensors()), strict=True))

    def _bind(self, program: Program, clients: slice, width: int) -> tuple[Values, list[Tensor]]:
        """Return a program's start for some clients, and the leaves that get gradients."""
        key = (clients.start, clients.stop, width)
        if key not in self._bound:
            views = self._flat.parts(self._flat.values[clients])
            leaves = {name: view.detach().requires_grad_() for name, view in views.items()}

            def tensor(name: str) -> Any:
                if name in self._fused:
                    return weights.Linear(self._fused[name], clients, self._anchor)
                if name in leaves:
                    return leaves[name]
                if name in self.job.start:
                    return self._buffers.get(name, self.job.start[name])[clients]
                return self.tools.network.tensor(name)

            self._bound[key] = program.blank(tensor), [*leaves.values(), self._anchor]
        return self._bound[key]

    def _program(self, batch: list[Tensor]) -> Program:
        width = batch[0].shape[1]
        if width not in self._programs:
            program = self.tools.program(self.job, self._opening.rebuilt(t[0] for t in batch))
            same = (program.trace.reached, program.first) == (
                self._main.trace.reached,
                self._main.first,
            )
            if not same or any(
                program.linear.get(n, 1e18) > self._main.linear[n] for n in self._fused
            ):
                raise Unstackable("its forward uses other weights for another batch size")
            self._programs[width] = program
        return self._programs[width]

    def _pass(self, number: int, clients: slice, batch: list[Tensor], masked: bool) -> None:
        """Run one batch forward and backward for some clients."""
        network, program, width = self.tools.network, self._program(batch), batch[0].shape[1]
        blank, leaves = self._bind(program, clients, width)
        shares = self._shares[number, clients]
        shares = shares if self._scale is None else shares * self._scale[clients]
        with network.autocast():
            results = program.run(blank, batch)
        if len(results) == 1:
            output, slope = results[0], shares.view(results[0].shape).to(results[0].dtype)
            self._losses[number, clients] = output.detach().view(-1)
        else:
            assert isinstance(network.loss, Separable)
            real = None
            if masked:
                real = (
                    torch.arange(width, device=shares.device) < self._counts[number, clients, None]
                )
            output = results[0]
            self._losses[number, clients], slope = network.loss.stacked(*results, shares, real)  # type: ignore[call-arg]
        # Given the slope as grad_outputs, autograd would spend most of a second importing SymPy.
        found = torch.autograd.grad(_Seed.apply(output, slope), leaves, allow_unused=True)  # type: ignore[no-untyped-call]
        if self._flat.names:
            rows = [gradient.reshape(len(output), -1) for gradient in found[:-1]]
            if number % self.job.feed.accumulate:
                self._flat.gradient[clients] += torch.cat(rows, 1)
            else:
                torch.cat(rows, 1, out=self._flat.gradient[clients])

    def _gradient(self, number: int, batch: list[Tensor], counts: list[int]) -> None:
        if self._padded or counts[-1] == counts[0] == self._width == min(counts):
            if len(batch[0]) > len(counts):
                batch = [tensor[: len(counts)] for tensor in batch]
            return self._pass(number, slice(0, len(counts)), batch, min(counts) < self._width)
        first = 0
        for stop, count in enumerate(counts, 1):
            if stop == len(counts) or counts[stop] != count:
                part = [tensor[first:stop, :count].contiguous() for tensor in batch]
                self._pass(number, slice(first, stop), part, masked=False)
                first = stop
        return None

    @torch.no_grad()
    def _step(self, active: int, rate: weights.Rate) -> None:
        allowed = None
        if self._scale is not None:
            gradient, scale = self._flat.gradient[:active], self._scale[:active]
            allowed = gradient.div_(scale[:, None]).sum(1).isfinite()
            scale.copy_(torch.where(allowed, scale, scale / 2))
        for weight in self._fused.values():
            weight.step(active, -1.0 if self.only_gradients else rate)
        if not self.only_gradients:
            self._flat.step(active, rate, allowed)

    def run(self) -> Trained:
        """Take all steps."""
        job, feed, network = self.job, self.job.feed, self.tools.network
        seed_layers(int(job.seeds[0]), network.device)
        actives = np.count_nonzero(feed.counts, axis=0).tolist()
        rates = upload(job.rates.T, network.device).to(self._shares.dtype)
        for number, batch in enumerate(self._batches()):
            self._gradient(number, batch, feed.counts[: actives[number], number].tolist())
            if (number + 1) % feed.accumulate == 0 or number + 1 == len(actives):
                step = number // feed.accumulate
                active = actives[step * feed.accumulate]
                each = job.rates[:active, step].tolist()
                self._step(
                    active, each[0] if min(each) == max(each) else rates[step, :active, None]
                )

        flat = self._flat
        matrix = flat.gradient if self.only_gradients else flat.values.sub_(flat.start)
        changes: dict[str, Change | Tensor] = {**flat.parts(matrix)}
        changes |= {name: weight.change() for name, weight in self._fused.items()}
        if not self.only_gradients:
            unreached = (name for name in job.trained if name not in changes)
            changes |= {name: torch.zeros_like(job.start[name]) for name in unreached}
        return Trained(
            Updates({name: changes[name] for name in job.trained if name in changes}),
            self._buffers,
            (self._losses.double() * self._counts).sum(0),
            None if job.optimizer is None else flat.states(),
            self._scale,
        )
