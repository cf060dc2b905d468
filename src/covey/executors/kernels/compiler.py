"""Builds a kernel for this CPU, and keeps it in the user's cache."""

from __future__ import annotations

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs
import torch
from torch import Tensor

log = logging.getLogger("covey")

_FLAGS = ["-O2", "-mavx2", "-mfma", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


@dataclass(frozen=True)
class Library:
    """A compiled file. Its functions take longs, doubles and pointers, and last the threads."""

    functions: ctypes.CDLL

    def call(self, name: str, *arguments: object) -> int:
        """Call a function. Nothing checks the tensors: their type and layout must be right."""
        given = map(_as_c, (*arguments, torch.get_num_threads()))
        return int(getattr(self.functions, name)(*given))


def _as_c(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_long(value)
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else value


def suited(*tensors: Tensor | None) -> bool:
    """Tell whether a call on these tensors is one for the kernels: on the CPU, and in fp32."""
    plain = all(t is None or (t.is_cpu and t.dtype == torch.float32) for t in tensors)
    return plain and not torch.is_autocast_enabled("cpu")


def packed(stack: Tensor) -> Tensor:
    """Return a stack in which each client's values are contiguous."""
    return stack if stack[0].is_contiguous() else stack.contiguous()


def strided(*stacks: Tensor | None) -> Iterator[Tensor | int | None]:
    """Give stacks as the kernels take them: each packed, then its step to the next client."""
    for stack in stacks:
        yield from (None, 0) if stack is None else (own := packed(stack), own.stride(0))


def library(source: str, **constants: int) -> Library | None:
    """Return the compiled C file with these constants defined, or None if it can't be had."""
    if os.environ.get("COVEY_KERNELS") == "0":
        return None
    return _built(source, tuple(f"-D{name}={value}" for name, value in constants.items()))


@cache
def _built(source: str, defines: tuple[str, ...]) -> Library | None:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    path = Path(__file__).with_name(source)
    flags = [*_FLAGS, *defines]
    code = path.read_bytes() + path.with_name("product.h").read_bytes()
    digest = hashlib.sha256(code + repr(flags).encode()).hexdigest()[:20]
    target = platformdirs.user_cache_path("covey") / "kernels" / f"{path.stem}-{digest}.so"
    try:
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                compiler = shlex.split(os.environ.get("CC", "cc"))
                command = [*compiler, *flags, str(path), "-o", f"{folder}/new.so", "-lm"]
                subprocess.run(command, check=True, capture_output=True, timeout=120)
                Path(folder, "new.so").replace(target)
        return Library(ctypes.CDLL(str(target)))
    except (OSError, subprocess.SubprocessError) as error:
        log.info("Using torch's kernels, since %s could not be built: %s", source, error)
        return None
