"""Loads data without training."""

import numpy as np

from covey.config.loading import load
from covey.core.data import Request
from covey.data.loading import load_data


def loaded(data, **keys):
    return load_data(load({"rounds": 1, "model": "linear", "data": data, **keys}))


def tensors(samples, number=-1):
    """Read all samples, client after client."""
    clients = np.arange(len(samples.sizes)).repeat(samples.sizes)
    positions = np.concatenate([np.arange(size) for size in samples.sizes])
    (batch,) = samples.read([Request(clients, positions, np.full(len(clients), number))])
    return batch.tensors()
