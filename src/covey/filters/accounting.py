"""How much privacy a run spends, by Google's dp-accounting."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dp_accounting
from dp_accounting import rdp

from covey.errors import ConfigError

# The accountant warns of each Rényi order that it can't use, and then uses the others.
logging.getLogger("absl").setLevel(logging.ERROR)


def _round_event(chance: float, noise: float, releases: int) -> Any:
    """Several releases by one cohort are one release with less noise."""
    gaussian = dp_accounting.GaussianDpEvent(noise / math.sqrt(releases))
    return dp_accounting.PoissonSampledDpEvent(chance, gaussian)


@dataclass(frozen=True)
class CentralAccount:
    """Rényi accounting for adding or removing a client, who is drawn with `chance` each round."""

    noise_multiplier: float
    chance: float
    delta: float
    releases: int = 1
    """The noisy sums in a round."""

    @classmethod
    def calibrated(
        cls, epsilon: float, rounds: int, chance: float, delta: float, releases: int
    ) -> CentralAccount:
        """Find the least noise with which `rounds` spend no more than `epsilon`."""

        def run(noise: float) -> Any:
            return dp_accounting.SelfComposedDpEvent(_round_event(chance, noise, releases), rounds)

        try:
            noise = dp_accounting.calibrate_dp_mechanism(
                rdp.RdpAccountant, run, epsilon, delta, tol=1e-4
            )
        except dp_accounting.mechanism_calibration.NoBracketIntervalFoundError as error:
            raise ConfigError(f"No noise reaches privacy.epsilon {epsilon}. Raise it.") from error
        return cls(float(noise), chance, delta, releases)

    @cached_property
    def _one_round(self) -> Any:
        event = _round_event(self.chance, self.noise_multiplier, self.releases)
        return rdp.RdpAccountant().compose(event)

    def epsilon(self, rounds: int) -> float:
        """Give what so many rounds have spent."""
        one = self._one_round
        return float(rdp.compute_epsilon(one.orders, rounds * one.rdp, self.delta)[0])


@dataclass(frozen=True)
class LocalAccount:
    """The analytic Gaussian mechanism (Balle and Wang 2018), which is exact for any epsilon."""

    noise_multiplier: float
    sensitivity: float
    """How far apart any two messages can be, in units of `clip`."""
    releases: Sequence[int]
    """After each round, the messages so far of the client that has sent most."""
    delta: float

    @classmethod
    def calibrated(
        cls, epsilon: float, sensitivity: float, releases: Sequence[int], delta: float
    ) -> LocalAccount:
        """Find the noise with which that client spends `epsilon` over the whole run."""
        once = float(dp_accounting.get_sigma_gaussian(epsilon, delta)) * (1 + 1e-9)
        return cls(
            once * sensitivity * math.sqrt(max(releases[-1], 1)), sensitivity, releases, delta
        )

    def epsilon(self, rounds: int) -> float:
        """Give what so many rounds have spent."""
        if not (count := self.releases[rounds - 1]):
            return 0.0
        deviation = self.noise_multiplier / self.sensitivity / math.sqrt(count)
        return float(dp_accounting.get_epsilon_gaussian(deviation, self.delta))
