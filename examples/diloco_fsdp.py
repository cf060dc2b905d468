"""DiLoCo between FSDP2 groups of two ranks, in a loop of your own.

torchrun --nproc-per-node 4 examples/diloco_fsdp.py
"""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import covey


def main(steps=60):
    with covey.connect(mesh={"shard": 2}) as world:
        model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 2)).to(world.device)
        fully_shard(model, mesh=world.axis("shard").mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        outer = {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}
        link = covey.attach(model, optimizer, world, algorithm="local_sgd", steps=10, outer=outer)

        torch.manual_seed(world.rank)  # Each rank has its own samples.
        losses = []
        for _ in range(steps):
            x = torch.randn(64, 16, device=world.device)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), x[:, :2].sin())
            loss.backward()
            optimizer.step()  # Every tenth one exchanges.
            losses.append(loss.item())
        if world.is_main:
            print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        return losses, link.full_state_dict()


if __name__ == "__main__":
    main()
