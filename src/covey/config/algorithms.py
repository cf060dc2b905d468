"""What happens to the clients' updates: the algorithm, the aggregator and the outer optimizer."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from covey.config.base import ByName, Count, Custom, Index, NonNegative, Part, Positive
from covey.config.client import Constant, OuterScheduleConfig

Decay = Annotated[float, Field(ge=0, lt=1)]


class FedAvg(Part):
    """Mix the clients' updates. Each round starts with a new optimizer."""

    name: Literal["fedavg"] = "fedavg"


class FedProx(Part):
    """FedAvg with a pull towards the model that the round started from."""

    name: Literal["fedprox"] = "fedprox"
    mu: NonNegative = 0.01
    """`mu`·(w − x) is added to each gradient."""


class Scaffold(Part):
    """Control variates against client drift: Karimireddy et al. 2020, option II."""

    name: Literal["scaffold"] = "scaffold"


class FedNova(Part):
    """Updates normalised by their local steps: Wang et al. 2020. It needs `sgd` on the clients."""

    name: Literal["fednova"] = "fednova"


class LocalSgd(Part):
    """FedAvg in which each client keeps its optimizer. With a Nesterov `outer` it is DiLoCo."""

    name: Literal["local_sgd"] = "local_sgd"
    average_optimizer_state: bool = False
    """Average the optimizers' moments at each exchange too."""


class SyncSgd(Part):
    """Data parallelism: at every step, mix the gradients, clip, and step."""

    name: Literal["sync_sgd"] = "sync_sgd"


AlgorithmConfig = Annotated[
    FedAvg | FedProx | Scaffold | FedNova | LocalSgd | SyncSgd | Custom, ByName(default="fedavg")
]


class Mean(Part):
    """The weighted mean."""

    name: Literal["mean"] = "mean"
    weights: Literal["samples", "uniform"] | None = None
    """By default `uniform` for `scaffold`, `local_sgd` and `sync_sgd`, and otherwise `samples`."""


class Dga(Part):
    """FLUTE's dynamic gradient aggregation: clients with a lower loss weigh more."""

    name: Literal["dga"] = "dga"
    beta: float = 1.0
    """A client's weight is exp(−`beta` · its training loss)."""


class Median(Part):
    """The median of each coordinate."""

    name: Literal["median"] = "median"


class TrimmedMean(Part):
    """The mean of each coordinate without its extremes."""

    name: Literal["trimmed_mean"] = "trimmed_mean"
    fraction: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    """The fraction of the clients cut off at each end."""


class Krum(Part):
    """The updates that lie closest to their neighbours."""

    name: Literal["krum"] = "krum"
    faulty: Index = 1
    """How many faulty clients to expect in a round."""
    select: Count = 1
    """How many updates to average. Above 1 it is multi-Krum."""


AggregateConfig = Annotated[
    Mean | Dga | Median | TrimmedMean | Krum | Custom, ByName(default="mean")
]


class Outer(Part):
    schedule: OuterScheduleConfig = Constant()
    """How the outer learning rate follows the run's progress."""


class OuterSgd(Outer):
    """`torch.optim.SGD`, given minus the update as its gradient."""

    name: Literal["sgd"] = "sgd"
    lr: NonNegative = 1.0
    """The outer learning rate."""
    momentum: NonNegative = 0.0
    """The outer momentum."""
    nesterov: bool = False
    """Use Nesterov's momentum."""

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0. Set outer.momentum.")
        return self


class Adaptive(Outer):
    lr: NonNegative = 0.01
    """The outer learning rate."""
    tau: Positive = 0.001
    """The step is `lr`·m/(√v + `tau`), and v starts at `tau`²."""


class OuterAdam(Adaptive):
    """FedAdam and FedYogi: Algorithm 2 of Reddi et al. 2021, without bias correction."""

    name: Literal["adam", "yogi"] = "adam"
    beta1: Decay = 0.9
    """The decay of m."""
    beta2: Decay = 0.99
    """The decay of v."""


class OuterAdagrad(Adaptive):
    """FedAdagrad: Algorithm 2 of Reddi et al. 2021."""

    name: Literal["adagrad"] = "adagrad"
    beta1: Decay = 0.0
    """The decay of m."""


OuterConfig = Annotated[OuterSgd | OuterAdam | OuterAdagrad, ByName(default="sgd")]
