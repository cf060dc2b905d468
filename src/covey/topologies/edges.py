"""Reads a graph's edges from a text file."""

from __future__ import annotations

import re
from pathlib import Path

from covey.core.files import GIB, decode, read_bytes
from covey.errors import ConfigError

MAX_BYTES = GIB // 4
_NODE = r"""["']?([0-9]{1,15}(?:[.][0-9]+)?(?:[eE][+]?[0-9]{1,2})?)["']?"""
# networkx writes {} after an edge without attributes.
_EDGE = re.compile(rf"[(\[]?{_NODE}[\s,;|]+{_NODE}[)\]]?(?:\s+\{{\}})?")
# A spreadsheet's #N/A or #REF! is a cell, not a comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|%|//")


def read_edges(path: Path, clients: int) -> list[tuple[int, int]]:
    """Return the pairs of node numbers. Comments, blank lines and a heading are skipped."""
    edges: list[tuple[int, int]] = []
    for number, whole in enumerate(decode(read_bytes(path, MAX_BYTES), path).splitlines(), 1):
        line = _COMMENT.split(whole)[0].strip().strip(",;| \t")
        ends = [float(end) for end in match.groups()] if (match := _EDGE.fullmatch(line)) else []
        if ends and all(end.is_integer() for end in ends):  # NumPy saves 1 as 1.000e+00.
            edges.append((int(ends[0]), int(ends[1])))
            if max(edges[-1]) >= clients:
                raise ConfigError(
                    f"{path}, line {number} names node {max(edges[-1])}, but the data has "
                    f"{clients} clients, numbered from 0 to {clients - 1}."
                )
        elif line.strip("\"',; \t") and (edges or not _is_heading(line)):
            raise ConfigError(f"{path}, line {number} should be two node numbers: {whole[:80]!r}")
    return edges


def _is_heading(line: str) -> bool:
    """An edge with a typing error, such as `0 l`, or with a remark must not pass for one."""
    cells = re.split(r"[,;|\t]+" if re.search(r"[,;|\t]", line) else " +", line)
    has_node = len(cells) <= 2 and any(cell.strip("\"' ").isdecimal() for cell in cells)
    return not has_node and not _EDGE.match(line) and bool(re.search(r"[^\W\deE]", line))
