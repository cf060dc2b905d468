"""Lists the files of a dataset, and numbers its classes."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from covey.core.files import existing
from covey.errors import ConfigError


def _natural(name: str) -> list[tuple[int, str]]:
    """A sort key under which client2 comes before client10."""
    pieces = re.findall(r"([0-9]+)|([^0-9]+)", name)
    return [(int(number or 0), text) for number, text in pieces]


def visible(folder: Path) -> list[Path]:
    """List a folder in natural order, without what operating systems leave there."""
    stray = ("__MACOSX", "Thumbs.db", "desktop.ini")
    found = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name not in stray]
    return sorted(found, key=lambda path: (_natural(path.name), path.name))


def files_of(path: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """Return the file itself, or the files in a folder."""
    if existing(path).is_file():
        return [path]
    files = [
        file
        for file in visible(path)
        if file.is_file() and (suffixes is None or file.name.lower().endswith(tuple(suffixes)))
    ]
    if not files:
        raise ConfigError(f"{path} has no {' or '.join(suffixes or ['text'])} files.")
    return files


def as_number(text: str) -> float | None:
    """Read a label as a finite number, if it is one."""
    try:
        number = float(text.replace("_", "?"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def number_classes(labels: Iterable[str]) -> tuple[list[str], dict[str, int]]:
    """Sort the labels, by value if all are numbers. Return the classes and each label's number."""
    values = {label: as_number(label) for label in labels}
    numbers = sorted({value for value in values.values() if value is not None})
    if None in values.values():
        return sorted(values), {label: number for number, label in enumerate(sorted(values))}
    place = {value: number for number, value in enumerate(numbers)}
    names = [str(int(value)) if value.is_integer() else str(value) for value in numbers]
    return names, {label: place[value] for label, value in values.items() if value is not None}
