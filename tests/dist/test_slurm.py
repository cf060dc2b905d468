"""The shipped batch script, and the end of a job, on a real cluster."""

import os
import sys
import time
from pathlib import Path

import pytest

import covey
from tests.dist.test_launchers import WITH_SLURM, needs_slurm
from tests.support.places import ROOT, call

pytestmark = needs_slurm

SIGNALLING = """
import atexit, os, signal, subprocess, time
import covey, torch

def load():
    return {"train": (torch.eye(20), torch.arange(20) % 2)}

class Signalling(covey.Filter):
    def send(self, message, work, state):
        asked = signal.getsignal(signal.SIGUSR1)
        if work.round == 2 and os.environ["SLURM_PROCID"] == "0" and not asked.status:
            subprocess.run(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
            while not asked.status:
                time.sleep(0.01)
            atexit.register(time.sleep, 1)  # On a cluster the ranks never exit all at once.
        return message
"""

# The first task of the array sleeps, and must not be requeued with the second.
REQUEUEING = """
trap 'scancel --full --signal=KILL $job; while [ -n "$(squeue -h)" ]; do sleep 0.1; done' EXIT
export BASH_ENV=$PWD/sleeper
echo '[ "$SLURM_ARRAY_TASK_ID" != 1 ] || exec sleep 300' >sleeper
job=$(sbatch --parsable --array=1-2 --nodes=1 --ntasks-per-node=2 --gpus-per-node=0 -o log "$@")
while state=$(squeue -h -j "$job"_2 -o %T) && [ -n "$state" ] && [ $SECONDS -lt 180 ]; do
  # SLURM holds a requeued job back for two minutes.
  [ "$state" != PENDING ] || scontrol update job="$job"_2 StartTime=now
  sleep 0.2
done
for task in 1 2; do scontrol show job "$job"_$task | grep -oE '(JobState|Restarts)=\\w+'; done
"""

ASKING = """
import os, time
from covey.runs.deadline import deadline

os.environ.pop("SLURM_JOB_END_TIME", None)  # As before SLURM 23.02.
print(deadline(time.time(), None))
"""


def on_cluster(script, *arguments, folder, **env):
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return call(WITH_SLURM, "bash", "-c", script, "bash", *arguments, cwd=folder, env=env)


def test_the_batch_script_requeues_itself_after_a_signal(tmp_path):
    (tmp_path / "own.py").write_text(SIGNALLING)
    (tmp_path / "config.yaml").write_text(
        "{rounds: 4, data: own.py:load, model: linear, filters: own.py:Signalling, device: cpu}"
    )
    done = on_cluster(REQUEUEING, ROOT / "examples/requeue.sbatch", "config.yaml", folder=tmp_path)
    log = (tmp_path / "log").read_text()
    states = ["JobState=RUNNING", "Restarts=0", "JobState=COMPLETED", "Restarts=1"]
    assert done.stdout.split() == states, done.stderr + log
    assert "Resuming after round 2" in log
    (folder,) = (tmp_path / "runs").iterdir()
    assert [row["round"] for row in covey.load(folder).metrics] == [1, 2, 3, 4]


def test_squeue_gives_the_end_of_a_job(tmp_path):
    (tmp_path / "ask.py").write_text(ASKING)
    script = """
    for limit in 5 2:00:00 UNLIMITED; do srun --time=$limit python ask.py; done
    both='python ask.py; until [ -s 1 ] && [ -s 2 ]; do sleep 0.1; done'
    sbatch --quiet --array=1-2 --time=1-02:03 --output=%a --wrap "$both"
    while [ -n "$(env -u SQUEUE_NAMES squeue -h)" ]; do sleep 0.1; done
    cat 1 2
    """
    began = time.time()
    done = on_cluster(script, folder=tmp_path, SQUEUE_NAMES="a filter from the user's profile")
    took = time.time() - began
    limits = [300, 7200, float("inf"), 93780, 93780]
    expected = [pytest.approx(began + took / 2 + limit - 10, abs=took / 2 + 2) for limit in limits]
    assert list(map(float, done.stdout.split())) == expected, done.stderr
