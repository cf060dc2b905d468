"""Builds the algorithm, the aggregator, the filters and the clients' optimizer."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from covey.aggregators import means, robust
from covey.algorithms.averaging import FedProx, LocalSgd, SyncSgd
from covey.algorithms.fednova import FedNova
from covey.algorithms.scaffold import Scaffold
from covey.config import algorithms as configs
from covey.config import filters as filter_configs
from covey.config.base import Custom
from covey.config.schema import Config
from covey.core.data import Batch, Data
from covey.core.feed import Prepare
from covey.core.job import ClientOptimizer
from covey.core.network import Network
from covey.core.parts import Aggregator, Algorithm, Filter
from covey.core.seeds import Seeds
from covey.errors import ConfigError, blame
from covey.filters import faults, privacy
from covey.filters.audit import LeakageAudit
from covey.filters.compression import Compress
from covey.topologies.sampling import Cohorts

T = TypeVar("T")


def _own(how: Custom, base: type[T], key: str) -> T:
    part = how.load()
    if not isinstance(part, base):
        with blame(f"{key}: could not make {how.attribute}"):
            part = part(**how.options)
    if not isinstance(part, base):
        raise ConfigError(f"{key}: {how.attribute} should extend covey.{base.__name__}.")
    return part


def algorithm_for(how: configs.AlgorithmConfig) -> Algorithm:
    """Build the algorithm that the config names."""
    if isinstance(how, Custom):
        return _own(how, Algorithm, "algorithm")
    if isinstance(how, configs.FedProx):
        return FedProx(how.mu)
    kinds = {"scaffold": Scaffold, "fednova": FedNova, "local_sgd": LocalSgd, "sync_sgd": SyncSgd}
    return kinds.get(how.name, Algorithm)()


def aggregator_for(config: Config, algorithm: Algorithm) -> Aggregator:
    """Build the aggregator that the config names, or the algorithm's mean."""
    how = config.aggregate or configs.Mean()
    match how:
        case Custom():
            return _own(how, Aggregator, "aggregate")
        case configs.Dga():
            return means.Dga(how.beta)
        case configs.Median():
            return robust.Median()
        case configs.TrimmedMean():
            return robust.TrimmedMean(how.fraction)
        case configs.Krum():
            return robust.Krum(how.faulty, how.select)
    unweighted = config.topology.name != "star" or (
        config.privacy and config.privacy.name == "central"
    )
    by_samples = (how.weights or algorithm.weights) == "samples" and not unweighted
    return means.BySamples() if by_samples else Aggregator()


def personal_names(config: Config, network: Network) -> frozenset[str]:
    """Name the tensors that stay with their clients. A glob may also match a whole module."""
    found: set[str] = set()
    for glob in config.personalize.patterns if config.personalize else ():
        matched = {
            name
            for alias, name in network.aliases.items()
            if fnmatchcase(alias, glob) or fnmatchcase(alias, f"{glob}.*")
        }
        if not matched:
            names = ", ".join(list(network.aliases)[:8])
            raise ConfigError(f"personalize: {glob} matches nothing. The model has {names}, ...")
        found |= matched
    if found.issuperset(network.trainable):
        raise ConfigError("personalize matches every parameter. For that, use topology: isolated.")
    return frozenset(found.intersection([*network.trainable, *network.buffers]))


def optimizer_for(config: Config, network: Network) -> tuple[ClientOptimizer, float]:
    """Return the clients' optimizer, and its learning rate."""
    how = config.client.optimizer
    if isinstance(how, Custom):
        kind = how.load()
    else:
        kind = next(
            getattr(torch.optim, n)
            for n in dir(torch.optim)
            if n.lower() == how.name and n[0].isupper()
        )
    if not (inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)):
        raise ConfigError(f"client.optimizer {how.name} should be a torch.optim.Optimizer class.")
    options = how.options
    if kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW) and _surely_valid(options):
        lr = options.get("lr", inspect.signature(kind).parameters["lr"].default)
    else:  # The first optimizer that a process makes costs it a second of imports.
        with blame("client.optimizer"):
            lr = kind([nn.Parameter(torch.zeros(2, 2))], **options).param_groups[0]["lr"]
    norms = {
        network.aliases[f"{path}.{name}".lstrip(".")]
        for path, layer in network.module.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if parameter.dim() <= 1 or name == "bias" or isinstance(layer, nn.LayerNorm | nn.RMSNorm)
    }
    spared = frozenset(norms if config.client.no_decay else ())
    return ClientOptimizer(kind, options, spared, config.client.clip_norm), float(lr)


def _surely_valid(options: dict[str, object]) -> bool:
    betas = options.get("betas", (0.0, 0.0))
    numbers = [options.get(key, 0) for key in ("lr", "momentum", "weight_decay", "eps")]
    return (
        options.keys() <= {"lr", "momentum", "weight_decay", "eps", "betas", "nesterov"}
        and all(isinstance(number, int | float) and number >= 0 for number in numbers)
        and isinstance(betas, tuple)
        and [isinstance(beta, float) and 0 <= beta < 1 for beta in betas] == [True, True]
        and bool(options.get("momentum") or not options.get("nesterov"))
    )


@dataclass(frozen=True)
class Filters:
    """All that acts on the clients' batches and updates."""

    chain: Sequence[Filter]
    compress: Compress | None
    """On a graph it acts in the mixing, and isn't in the chain."""
    prepare: Prepare | None
    epsilon: Callable[[int], float] | None
    noise_multiplier: float | None


def filters_for(
    config: Config, network: Network, data: Data, example: Batch, cohorts: Cohorts, rounds: int
) -> Filters:
    """Build them in their order: faults, the user's, local noise, compression, clipping, audit."""
    how, seeds = config.faults, Seeds(config.seed)
    faulty = faults.faulty_clients(len(data.train.sizes), how.fraction, seeds) if how else None
    chain: list[Filter] = []
    if faulty is not None and isinstance(how, filter_configs.Negate | filter_configs.Scale):
        factor = -how.scale if isinstance(how, filter_configs.Negate) else how.factor
        chain.append(faults.Scale(faulty, factor))
    elif faulty is not None and isinstance(how, filter_configs.RandomUpdate):
        chain.append(faults.Randomize(faulty, how.std))
    chain += [_own(own, Filter, "filters") for own in config.filters]
    noise, epsilon = _privacy(config, cohorts, rounds) if config.privacy else (None, None)
    bits = 8 * network.parameters[network.trainable[0]].element_size()
    compress = Compress(config.compression, bits) if config.compression else None
    chain += [noise] if isinstance(noise, privacy.Local) else []
    chain += [compress] if compress and config.topology.name == "star" else []
    chain += [noise] if isinstance(noise, privacy.Central) else []
    if config.audit:
        chain.append(
            LeakageAudit(config.audit, network, data, example, personal_names(config, network))
        )
    flips = faulty if isinstance(how, filter_configs.FlipLabels) else None

    def prepare(batch: Batch, client: int, seed: int) -> Batch:
        if flips is not None and flips[client]:
            batch = faults.flipped(batch, data.info.classes or 0)
        return data.augment(batch, seed) if data.augment else batch

    changes = flips is not None or data.augment is not None
    return Filters(
        chain,
        compress,
        prepare if changes else None,
        epsilon,
        noise.noise_multiplier if noise else None,
    )


def _privacy(
    config: Config, cohorts: Cohorts, rounds: int
) -> tuple[privacy.Central | privacy.Local, Callable[[int], float]]:
    from covey.filters.accounting import CentralAccount, LocalAccount

    how = config.privacy
    assert how is not None
    releases = (config.client.steps or 1) if config.algorithm.name == "sync_sgd" else 1
    if how.name == "central":
        terms = (float(cohorts.chances()[0]), how.delta, releases)
        central = CentralAccount(how.noise_multiplier or 0.0, *terms)
        if how.epsilon:
            central = CentralAccount.calibrated(how.epsilon, rounds, *terms)
        return privacy.Central(how.clip, central.noise_multiplier, cohorts.sample), central.epsilon
    counts, most = np.zeros(len(cohorts.sizes), np.int64), [0]
    for cohort in map(cohorts.cohort, range(1, rounds + 1)):
        counts[cohort] += releases * (cohorts.sizes[cohort] > 0)
        most.append(int(counts[cohort].max(initial=most[-1])))
    # Two updates can be 2·clip apart, and dga's weights, scaled by clip, another clip.
    hides_weight = isinstance(config.aggregate, configs.Dga)
    sensitivity = math.sqrt(4 + hides_weight)
    local = LocalAccount(how.noise_multiplier or 0.0, sensitivity, most[1:], how.delta)
    if how.epsilon:
        local = LocalAccount.calibrated(how.epsilon, sensitivity, most[1:], how.delta)
    return privacy.Local(how.clip, local.noise_multiplier, hides_weight), local.epsilon
