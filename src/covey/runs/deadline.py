"""When a run must have paused: `time_limit`, or the end of its SLURM job."""

from __future__ import annotations

import logging
import math
import os
import re
import subprocess
import time

log = logging.getLogger("covey")

SLURM_MARGIN = 10.0
"""Seconds left for the processes to exit, and for the batch script to requeue."""


def deadline(started: float, time_limit: float | None) -> float:
    """Give the time by `time.time()`, which is infinite if there is no limit."""
    return min(started + (time_limit or math.inf), _slurm_end() - SLURM_MARGIN)


def _slurm_end() -> float:
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        return float(end)
    if not (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
        return math.inf
    left = _time_left(job)  # Before SLURM 23.02 there is no variable.
    if match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left):
        days, hours, minutes, seconds = map(int, match.groups("0"))
        return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if left != "UNLIMITED":
        log.warning("squeue doesn't say when job %s ends. To pause in time, set time_limit.", job)
    return math.inf


def _time_left(job: str) -> str:
    """Give squeue's answer, such as `1-02:03:04`, or nothing."""
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A %L"]
    # A user's SQUEUE_PARTITION and the like could hide the job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        listing = subprocess.run(command, env=env, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    # One task of an array has the array's own id, for which squeue lists them all.
    found = re.search(rf"^{job} (\S+)", listing.stdout, re.MULTILINE)
    return found[1] if found else ""
