import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.config.data import Flip, Mix, RandomCrop
from covey.core.data import Batch
from covey.core.seeds import shuffled
from covey.data.augment import Recipe
from tests.support import toys
from tests.support.reading import loaded, tensors


def numbered():
    return {"train": (torch.arange(5000.0)[:, None], torch.arange(5000) % 10)}


def split(**how):
    return loaded({"name": numbered, "split": how}).train


def by_class(samples):
    return torch.stack(
        [own.bincount(minlength=10) for own in tensors(samples)[1].split(samples.sizes.tolist())]
    )


@pytest.mark.parametrize("alpha", [0.001, 0.5, 10_000])
def test_dirichlet_uses_every_sample_once_at_any_alpha(alpha):
    samples = split(name="dirichlet", clients=1000, alpha=alpha)
    assert sorted(tensors(samples)[0].flatten().tolist()) == list(range(5000))


def test_dirichlet_shares_have_the_distributions_variance():
    shares = by_class(split(name="dirichlet", clients=50, alpha=0.5)) / 500
    assert shares.var().item() == pytest.approx((1 / 50) * (49 / 50) / (50 * 0.5 + 1), rel=0.25)


@given(st.integers(4, 30), st.integers(3, 10))
def test_labels_gives_each_client_so_many_classes(clients, per_client):
    counts = by_class(split(name="labels", clients=clients, per_client=per_client))
    assert (counts > 0).sum(1).tolist() == [per_client] * clients
    assert counts.sum(0).tolist() == [500] * 10


@pytest.mark.parametrize("by", ["samples", "clients"])
def test_holdout_takes_its_fractions_without_overlap(by):
    data = loaded({"name": numbered, "holdout": {"val": 0.1, "test": 0.2, "by": by}})
    parts = [tensors(part)[0].flatten().tolist() for part in (data.train, data.val, data.test)]
    assert list(map(len, parts)) == [3500, 500, 1000]
    assert len(set().union(*parts)) == 5000
    assert set(data.test.ids).isdisjoint(data.train.ids) == (by == "clients")


def test_data_that_names_its_clients_takes_no_split():
    with pytest.raises(covey.ConfigError, match=r"data\.split"):
        loaded({"name": toys.clients, "split": "iid"})


@given(st.integers(1, 500), st.integers(0, 2**62))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), np.full(size, size), np.full(size, key))) == list(
        range(size)
    )


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
@given(st.integers(0, 999))
def test_mixed_labels_are_in_the_proportion_of_the_pixels(name, seed):
    batch = Batch(torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, 9, 7), torch.arange(2))
    mixed = Recipe([Mix(name=name)], 2)(batch, seed)
    torch.testing.assert_close(mixed.inputs.mean((1, 2, 3)), mixed.targets[:, 1])


def test_crops_and_flips_are_shifts_and_mirrors():
    image = torch.arange(1.0, 10).view(1, 3, 3)
    batch = Recipe([RandomCrop(padding=1), Flip()], 2)(
        Batch(image.expand(400, 1, 3, 3), torch.zeros(400)), 0
    )
    padded = torch.nn.functional.pad(image, [1] * 4)
    crops = [padded[:, top : top + 3, left : left + 3] for top in range(3) for left in range(3)]
    assert {str(found) for found in batch.inputs} == {
        str(t) for crop in crops for t in (crop, crop.flip(2))
    }


def test_normalize_applies_to_evaluation_too():
    plain = loaded("digits")
    scaled = loaded({"name": "digits", "augment": {"name": "normalize", "mean": 0.5, "std": 2}})
    torch.testing.assert_close(tensors(scaled.test)[0], (tensors(plain.test)[0] - 0.5) / 2)
