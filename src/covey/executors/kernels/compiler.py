"""Builds a kernel for this CPU, and keeps it in the user's cache."""

from __future__ import annotations

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import platformdirs
import torch

log = logging.getLogger("covey")

_FLAGS = ["-O2", "-mavx2", "-mfma", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


def library(source: str, **constants: int) -> ctypes.CDLL | None:
    """Return the compiled C file with these constants defined, or None if it can't be had."""
    if os.environ.get("COVEY_KERNELS") == "0":
        return None
    return _built(source, tuple(f"-D{name}={value}" for name, value in constants.items()))


@cache
def _built(source: str, defines: tuple[str, ...]) -> ctypes.CDLL | None:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    path = Path(__file__).with_name(source)
    flags = [*_FLAGS, *defines]
    digest = hashlib.sha256(path.read_bytes() + repr(flags).encode()).hexdigest()[:20]
    target = platformdirs.user_cache_path("covey") / "kernels" / f"{path.stem}-{digest}.so"
    try:
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                compiler = shlex.split(os.environ.get("CC", "cc"))
                command = [*compiler, *flags, str(path), "-o", f"{folder}/new.so"]
                subprocess.run(command, check=True, capture_output=True, timeout=120)
                Path(folder, "new.so").replace(target)
        return ctypes.CDLL(str(target))
    except (OSError, subprocess.SubprocessError) as error:
        log.info("Using torch's kernels, since %s could not be built: %s", source, error)
        return None
