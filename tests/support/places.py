"""Where the tests find real data, and how they start covey as a user would."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
LEAF = SHARED / "data/leaf/synthetic_0.5_0.5.json"
FASHION = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
DIGITS = str(ROOT / "examples/digits.yaml")
COVEY = [sys.executable, "-m", "covey"]

needs_fashion = pytest.mark.skipif(not FASHION.is_dir(), reason="needs dataset-fashion-mnist")
needs_leaf = pytest.mark.skipif(not LEAF.exists(), reason="needs the LEAF file")


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"needs {name}")


def call(*command, env=None, timeout=200, **options):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )


def cli(*arguments, **options):
    return call(*COVEY, *arguments, **options)


def start(*command, env=None, **options):
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def rounds_done(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def await_round(folder, round, process):
    deadline = time.monotonic() + 150
    while rounds_done(folder) < round:
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)
