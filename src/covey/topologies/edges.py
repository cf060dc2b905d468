"""Reads a graph's edges from a text file."""

from __future__ import annotations

import re
from pathlib import Path

from covey.core.files import GIB, decode, read_bytes
from covey.errors import ConfigError

MAX_BYTES = GIB // 4
_NODE = r"""["']?([0-9]{1,18})(?:[.]0+)?["']?"""
# networkx writes {} after an edge without attributes.
_EDGE = re.compile(rf"[(\[]?{_NODE}[\s,;|]+{_NODE}[)\]]?(?:\s+\{{\}})?")


def read_edges(path: Path, clients: int) -> list[tuple[int, int]]:
    """Return the pairs of node numbers. Comments, blank lines and a heading are skipped."""
    edges: list[tuple[int, int]] = []
    for number, whole in enumerate(decode(read_bytes(path, MAX_BYTES), path).splitlines(), 1):
        line = re.split(r"#|%|//", whole)[0].strip().strip(",;| \t")
        if match := _EDGE.fullmatch(line):
            edges.append((int(match[1]), int(match[2])))
            if max(edges[-1]) >= clients:
                raise ConfigError(
                    f"{path}, line {number} names node {max(edges[-1])}, but the data has "
                    f"{clients} clients, numbered from 0 to {clients - 1}."
                )
        elif line.strip("\"',; \t") and (edges or not _is_heading(line)):
            raise ConfigError(f"{path}, line {number} should be two node numbers: {whole[:80]!r}")
    return edges


def _is_heading(line: str) -> bool:
    """An edge with a typing error, such as `0 l`, must not pass for one."""
    cells = re.split(r"[\s,;|]+", line)
    return len(re.findall(r"[^\W\d]", line)) >= 2 and not (
        len(cells) <= 2 and any(cell.strip("\"'").isdecimal() for cell in cells)
    )
