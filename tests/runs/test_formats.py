"""Each `format_N` folder was paused by the release that introduced format N. Never rewrite one."""

import shutil
from pathlib import Path

import pytest

import covey


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name
)
def test_a_stored_run_opens_and_resumes(stored, train, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "stored")
    assert covey.load(folder).model[1].weight.shape == (10, 64)
    resumed = train(folder / "config.yaml", out=folder, resume=True)
    unbroken = train(folder / "config.yaml")
    assert resumed.metrics[-1]["test_loss"] == pytest.approx(
        unbroken.metrics[-1]["test_loss"], abs=1e-5
    )
    assert [row["round"] for row in resumed.metrics] == [1, 2, 3, 4]
