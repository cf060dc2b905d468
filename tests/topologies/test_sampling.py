import numpy as np
import pytest

from covey.core.seeds import Seeds
from covey.topologies.sampling import Cohorts


def frequencies(cohorts, rounds=3000):
    drawn = [cohorts.cohort(round) for round in range(1, rounds + 1)]
    assert all(len(set(cohort)) == len(cohort) for cohort in drawn)
    return np.bincount(np.concatenate(drawn), minlength=len(cohorts.sizes)) / rounds, drawn


def test_one_client_is_drawn_in_proportion_to_its_size():
    found, _ = frequencies(Cohorts(np.array([10, 0, 30, 60]), 1, Seeds(0), "size"))
    assert found == pytest.approx([0.1, 0, 0.3, 0.6], abs=0.025)


def test_a_huge_client_does_not_crowd_out_the_cohort():
    assert len(Cohorts(np.array([10**9, 1, 1, 1]), 3, Seeds(0), "size").cohort(1)) == 3


def test_independent_draws_have_a_binomial_count():
    found, drawn = frequencies(
        Cohorts(np.ones(20, int), 8, Seeds(0), "independent", availability=0.5)
    )
    assert found == pytest.approx([0.2] * 20, abs=0.03)
    assert np.var([len(cohort) for cohort in drawn]) == pytest.approx(20 * 0.2 * 0.8, rel=0.1)
