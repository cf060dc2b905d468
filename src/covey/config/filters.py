"""What is done to an update on its way: privacy, compression, the audit, simulated faults."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from covey.config.base import (
    ByName,
    Fraction,
    Index,
    Items,
    NonNegative,
    Part,
    Positive,
    Probability,
    Section,
)


class Privacy(Part):
    clip: Positive
    """Each update is clipped to this norm."""
    noise_multiplier: NonNegative | None = None
    """The noise's deviation, as a multiple of `clip`. Give this or `epsilon`."""
    epsilon: Positive | None = None
    """The budget of the whole run, to which the noise is calibrated."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The delta at which epsilon is stated."""

    @model_validator(mode="after")
    def _noise_or_epsilon(self) -> Self:
        if (self.noise_multiplier is None) == (self.epsilon is None):
            raise ValueError("Give exactly one of noise_multiplier and epsilon.")
        return self


class CentralPrivacy(Privacy):
    """Clients are drawn independently, and Gaussian noise is added to their updates' sum."""

    name: Literal["central"] = "central"


class LocalPrivacy(Privacy):
    """Each client clips its update and adds Gaussian noise itself."""

    name: Literal["local"] = "local"


PrivacyConfig = Annotated[CentralPrivacy | LocalPrivacy, ByName()]


class Compression(Part):
    error_feedback: bool = False
    """Each client keeps what compression lost, and adds it to its next update."""


class Quantize(Compression):
    """Send each value in a few bits."""

    name: Literal["quantize"] = "quantize"
    bits: Annotated[int, Field(ge=1, le=16)] = 8
    """Bits for each value."""


class TopK(Compression):
    """Send only the values of largest magnitude."""

    name: Literal["top_k"] = "top_k"
    fraction: Fraction
    """The fraction of the values that is sent."""


CompressionConfig = Annotated[Quantize | TopK, ByName()]


class Audit(Section):
    """Measures what each update reveals about its client's tokens. `audit: true` turns it on."""

    rare_rank: Index | None = None
    """Tokens beyond this frequency rank count as rare."""
    max_leaked: Probability | None = None
    """Drop a client from the round if its update reveals more than this share of its tokens."""
    max_epsilon: NonNegative | None = None
    """Drop a client from the round if its practical epsilon is above this."""


class Personalize(Section):
    """What stays with each client. A glob or a list of globs is short for `{patterns: ...}`."""

    patterns: Annotated[Items[str], Field(min_length=1)]
    """Globs over the names of parameters and buffers."""

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, value: Any) -> Any:
        return {"patterns": value} if isinstance(value, str | list | tuple) else value


class Fault(Part):
    fraction: Probability
    """The fraction of the clients that are faulty."""


class FlipLabels(Fault):
    """Faulty clients train on wrong labels."""

    name: Literal["flip_labels"] = "flip_labels"


class Negate(Fault):
    """Faulty clients send their update reversed."""

    name: Literal["negate"] = "negate"
    scale: Positive = 1.0
    """What the reversed update is multiplied by."""


class Scale(Fault):
    """Faulty clients send a multiple of their update."""

    name: Literal["scale"] = "scale"
    factor: float
    """What the update is multiplied by."""


class RandomUpdate(Fault):
    """Faulty clients send Gaussian noise."""

    name: Literal["random"] = "random"
    std: NonNegative = 1.0
    """The noise's deviation."""


FaultsConfig = Annotated[FlipLabels | Negate | Scale | RandomUpdate, ByName()]
