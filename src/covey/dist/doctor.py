"""Shows what each process sees, and checks that they can sum a tensor."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping

import torch

from covey.dist.exchange import BUCKET_BYTES, Exchange
from covey.dist.watch import watched
from covey.dist.world import connect
from covey.errors import TrainingError


def examine(mesh: Mapping[str, int], device: str) -> None:
    """Print the findings on rank 0."""
    with connect(mesh, device=device) as world, watched(world):
        groups = ", ".join(f"{name} {world.axis(name).ranks}" for name in world.axes)
        lines = world.gather_objects(f"{world}, {torch.get_num_threads()} threads; {groups}")
        exchange = Exchange(world, ("model", "data"))
        seconds = []
        for _ in range(5):
            values = torch.full((BUCKET_BYTES // 4,), world.rank + 1.0, device=world.device)
            world.barrier()
            start = time.perf_counter()
            exchange.sum([values])
            low, high = map(float, values.aminmax())
            seconds.append(time.perf_counter() - start)
            if not low == high == world.size * (world.size + 1) / 2:
                raise TrainingError(f"The all-reduce gave a wrong sum on rank {world.rank}: {low}.")
        if world.is_main:
            print(f"torch {torch.__version__}", *lines, sep="\n")
            took = f"{statistics.median(seconds) * 1000:.1f} ms"
            print(f"all-reduce of {BUCKET_BYTES >> 20} MiB: correct, {took}", flush=True)
