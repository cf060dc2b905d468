"""covey, through `covey.run`. The variant `own` brings the model as a user's module."""

import itertools
import tempfile

import covey
from benchmarks import workloads

VARIANTS = {
    "fedprox": {"algorithm": {"name": "fedprox", "mu": 0.01}},
    "scaffold": {"algorithm": "scaffold"},
    "central": {"privacy": {"name": "central", "clip": 1.0, "noise_multiplier": 0.1}},
    "bf16": {"precision": "bf16"},
}


def main():
    args = workloads.arguments()
    workload = workloads.WORKLOADS[args.workload]
    config = {
        "rounds": len(args.cohorts),
        "model": workload.architecture if args.variant == "own" else workload.builtin,
        "data": {"name": "benchmarks.runners.in_covey:data", "workload": args.workload},
        "client": {
            "optimizer": workload.optimizer,
            "batch_size": workload.batch_size,
            "shuffle": False,
        },
        "topology": {"sample": workload.cohort},
        "device": args.device,
    }
    with tempfile.TemporaryDirectory() as folder:
        result = covey.run(
            config | VARIANTS.get(args.variant, {}),
            out=f"{folder}/run",
            procs=args.procs,
            quiet=True,
        )
        began = (
            (result.path / "config.yaml").stat().st_mtime
        )  # Written just before the first round.
        ticks = list(
            itertools.accumulate((row["seconds"] for row in result.metrics), initial=began)
        )
        workloads.report(args, ticks, result.model)


def data(workload):
    return {"train": dict(enumerate(workloads.client_data.__wrapped__(workload)))}


if __name__ == "__main__":
    main()
