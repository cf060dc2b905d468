"""When a run must have paused: `time_limit`, or the end of its SLURM job."""

from __future__ import annotations

import math
import os
import re
import subprocess
import time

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
    try:  # Before SLURM 23.02 there is no variable.
        command = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
        left = subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return math.inf
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left.strip())
    if not match:
        return math.inf
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
