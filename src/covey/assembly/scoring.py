"""Which metrics a run reports, and whether the keys that it watches will exist."""

from __future__ import annotations

from torch import Tensor

from covey.config.base import suggest
from covey.config.evaluation import CustomMetric
from covey.config.schema import Config
from covey.core.data import Batch, Data
from covey.core.losses import CrossEntropy, Elementwise, MeanSquaredError, classes_last
from covey.core.metrics import BUILTIN, Metric, is_binary
from covey.core.network import Network, Output
from covey.engine.evaluation import Evaluation
from covey.errors import ConfigError, blame

BATCH_VALUES = 1 << 18


def _has_classes(network: Network, output: Output) -> bool:
    values, targets = output.values, output.targets
    if (
        not isinstance(values, Tensor)
        or targets is None
        or isinstance(network.loss, MeanSquaredError)
    ):
        return False
    if isinstance(network.loss, Elementwise):
        return True
    if targets.is_floating_point():
        return False
    if is_binary(values, targets):  # Under the user's own loss, these could be counts.
        return not isinstance(network.loss, CrossEntropy) and bool(
            ((targets == 0) | (targets == 1)).all()
        )
    return classes_last(values, targets).shape[:-1].numel() == targets.numel()


def evaluation_for(config: Config, network: Network, example: Batch, output: Output) -> Evaluation:
    """Decide from an `output` of the model what can be measured, and in what batches."""
    classes = _has_classes(network, output)
    metrics = {"accuracy": BUILTIN["accuracy"]} if classes else {}
    for how in config.metrics:
        if isinstance(how, CustomMetric):
            if how.key in metrics or how.key == "loss":
                raise ConfigError(f"metrics has two named {how.key}. Give yours a label.")
            function = how.bound()
            with blame(f"metrics: {how.attribute} should return the batch's mean"):
                float(function(output.values, output.targets))
            metrics[how.key] = Metric(how.key, how.better == "higher", mean=function)
        elif how.name != "loss":
            many = (
                classes
                and output.targets is not None
                and not is_binary(output.values, output.targets)
            )
            if not (many if how.name in ("top5_accuracy", "perplexity") else classes):
                raise ConfigError(
                    f"metrics {how.name} needs a model that gives a score for each class."
                )
            metrics[how.name] = BUILTIN[how.name]
    values = example.tensors()[0][0].numel() + (
        output.values[0].numel() if isinstance(output.values, Tensor) else 0
    )
    size = config.evaluate.batch_size or max(
        config.client.batch_size, min(1024, BATCH_VALUES // values)
    )
    by_sample = isinstance(output.values, Tensor) and output.values.shape[:1] == (2,)  # Of two.
    how_often = config.evaluate
    return Evaluation(
        list(metrics.values()),
        size,
        output.loss is None and by_sample,
        how_often.finetune,
        how_often.clients,
    )


def check_watched(config: Config, data: Data, evaluation: Evaluation) -> None:
    """Refuse a metric to steer by that no row would have."""
    keys = ["train_loss", *(["consensus_distance"] if config.topology.name != "star" else [])]
    for part, samples in (("val", data.val), ("test", data.test)):
        if samples is None:
            if getattr(config.evaluate, f"{part}_every"):
                raise ConfigError(f"evaluate.{part}_every is set, but the data has no {part}.")
            continue
        spreads = [
            i for i, used in (("", samples.by_client), ("_own", evaluation.own_models)) if used
        ]
        suffixes = [
            "",
            *(f"{infix}_{end}" for infix in spreads for end in ("mean", "worst", "p10")),
        ]
        names = ["loss", *(metric.name for metric in evaluation.metrics)]
        keys += [f"{part}_{name}{suffix}" for name in names for suffix in suffixes]
    for key, metric in (
        config.watched | {"checkpoint.best": config.checkpoint.best or keys[0]}
    ).items():
        if metric not in keys:
            hint = suggest(metric, keys, "metrics")
            if metric.startswith("val_") and data.val is None:
                hint = "The data has no val: data.holdout makes one."
            raise ConfigError(f"{key} is {metric}, which this run doesn't measure. {hint}")
