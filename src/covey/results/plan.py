"""`covey plan`: what each process would hold and send."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch

from covey.assembly.design import Design
from covey.config.schema import Config
from covey.core import placement
from covey.core.stepper import Stepper
from covey.core.tensors import Ints
from covey.data.loading import load_data
from covey.engine.residence import Residence
from covey.errors import ConfigError
from covey.results.tables import aligned, in_bytes
from covey.subnetworks.blocks import BlockShares
from covey.subnetworks.width import WidthShares

SHOWN = 32


def describe_plan(config: Config, processes: int) -> str:
    """Describe the first round on so many processes."""
    if processes < 1:
        raise ConfigError(f"--procs is {processes}, but it should be 1 or more.")
    design = Design(config, load_data(config), torch.device("cpu"), processes)
    homes = placement.balanced(design.work, processes) if design.homes is None else design.homes
    size = sum(parameter.numel() for parameter in design.network.parameters.values())
    stretch = (
        f" (stretched {design.stretch:.2f} times to equal FLOPs)" if design.stretch != 1 else ""
    )
    lines = [f"{len(homes):,} clients, {design.rounds:,} rounds{stretch}, {size:,} parameters."]
    for section in (_shares(design, homes), _graph(design, homes), _processes(design, homes)):
        if found := list(section):
            lines += ["", *found]
    return "\n".join(lines)


def _shares(design: Design, homes: Ints) -> Iterator[str]:
    shares, clients = design.shares, range(min(len(homes), SHOWN))
    if isinstance(shares, BlockShares):
        table = shares.table(1)
        yield "Blocks: " + ", ".join(f"{n} {block.name}" for n, block in enumerate(shares.blocks))
        held = [" ".join(map(str, np.flatnonzero(table[client]))) for client in clients]
    elif isinstance(shares, WidthShares):
        held = [f"{shares.keep[client]:.0%} of the hidden units" for client in clients]
    else:
        return
    rows = [(design.data.train.ids[client], homes[client], held[client]) for client in clients]
    yield from aligned([("client", "process", "holds"), *rows])
    if len(homes) > SHOWN:
        yield f"and {len(homes) - SHOWN:,} more clients"


def _graph(design: Design, homes: Ints) -> Iterator[str]:
    if graph := design.graph:
        degrees, gap = np.concatenate([a.sum(1) for a in graph.period]), graph.spectral_gap()
        yield f"Degrees: min {degrees.min():g}, mean {degrees.mean():.3g}, max {degrees.max():g}"
        over = f" over {len(graph.period)} rounds" if len(graph.period) > 1 else ""
        yield f"Spectral gap{over}: " + (
            "too many clients to work out" if gap is None else f"{max(gap, 0):.5f}"
        )
        both_ways = 1 if (graph.union() != graph.union().T).nnz else 2
        crossing, edges = graph.crossing(homes) // both_ways, graph.union().nnz // both_ways
        yield f"Edges that cross processes: {crossing:,} of {edges:,}"


def _moments(design: Design) -> float:
    """Count the optimizer's values for each value of a parameter, by letting it take a step."""
    parameter = torch.nn.Parameter(torch.ones(64, 64))
    parameter.grad = torch.ones(64, 64)
    stepper = Stepper(design.optimizer, {"weight": parameter})
    try:
        stepper.step(design.lr)
    except (RuntimeError, TypeError):  # It needs a closure, or sparse gradients.
        return 2
    return round(sum(t.numel() for t in stepper.state().values()) / parameter.numel(), 1)


def _processes(design: Design, homes: Ints) -> Iterator[str]:
    network, shares, config = design.network, design.shares, design.config
    sizes = {
        name: t.numel() * t.element_size() for name, t in network.tensors(network.names).items()
    }
    trained, moments = set(network.trainable), _moments(design)
    residence = Residence.of(shares, homes, 1, design.processes)
    chances = design.cohorts.chances() * (design.graph is not None or design.data.train.sizes > 0)
    receivers = (
        design.graph.period[0].sum(0) * getattr(config.topology, "mixings", 1)
        if design.graph
        else 1
    )
    messages = chances * receivers * ((design.batching.steps or 1) if design.synchronous else 1)

    def held_bytes(client: int, kinds: set[str]) -> float:
        share, total = shares.of(client, 1), 0.0
        for name in (n for piece in share.held for n in shares.pieces[piece].names if n in kinds):
            kept = share.windows[name].indices.items() if name in share.windows else ()
            total += sizes[name] * math.prod(
                len(i) / network.tensor(name).shape[d] for d, i in kept
            )
        return total

    def each(kinds: set[str]) -> np.ndarray:
        clients = range(len(homes) if config.subnetworks else 1)
        return np.resize([held_bytes(client, kinds) for client in clients], len(homes))

    own, sent = each(trained), each({*trained, *network.buffers} - design.personal) * messages
    rows: list[tuple[object, ...]] = [
        ("process", "clients", "parameters", "memory", "bytes a round")
    ]
    whole = []
    for rank in range(design.processes):
        mine, names = homes == rank, residence.resident_names(shares, rank)
        memory: float = sum(sizes[name] for name in names)
        if design.synchronous:
            pieces = [
                piece
                for piece, ranks in zip(shares.pieces, residence.holders, strict=True)
                if rank in ranks
            ]
            memory += (1 + moments) * sum(
                sizes[n] for piece in pieces for n in piece.names if n in trained
            )
        else:  # The sums, and a client in flight with its gradient. Then what the clients keep.
            slots = moments * design.algorithm.keeps_optimizer + len(design.algorithm.client_state)
            memory += (3 + moments * (not design.algorithm.keeps_optimizer)) * own[mine].max(
                initial=0
            )
            memory += (slots + 2 * bool(design.graph)) * own[mine].sum()
        count = sum(
            network.parameters[name].numel() for name in names if name in network.parameters
        )
        rows.append(
            (rank, f"{mine.sum():,}", f"{count:,}", in_bytes(memory), in_bytes(sent[mine].sum()))
        )
        whole += [str(rank)] * (len(names) == len(network.names))
    gradients, steps = (
        sum(sizes[name] for name in trained),
        design.batching.per_round(design.data.train.sizes).mean(),
    )
    count = sum(parameter.numel() for parameter in network.parameters.values())
    ddp = sum(sizes.values()) + (2 + moments) * gradients  # Its buckets are a second copy of them.
    rows.append(
        (
            "DDP",
            1,
            f"{count:,}",
            in_bytes(ddp),
            in_bytes(gradients * steps / design.batching.accumulate),
        )
    )
    yield from aligned(rows)
    yield "Memory is an estimate for weights, gradients and optimizer state, without activations."
    yield "Bytes are what a process's clients send before compression; DDP's are for equal steps."
    if isinstance(shares, BlockShares) and whole:
        why = (
            "hold every block between them"
            if shares.how.masking == "forward"
            else "run every block"
        )
        yield f"The clients of process {', '.join(whole)} {why}: no weights are saved there."
