"""What every reader of users' files needs."""

from __future__ import annotations

import gzip
import math
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

import charset_normalizer

from covey.data.lazy import natural
from covey.errors import ConfigError

GIB = 1 << 30
# What people's programs write. With more, a few accented letters pass for another script.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def existing(path: Path, limit: float = math.inf) -> Path:
    """Refuse a path that is missing, or a file larger than `limit` bytes."""
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Paths in a config file are relative to it.")
    if path.is_file() and path.stat().st_size > limit:
        raise ConfigError(f"{path} is larger than {limit / GIB:g} GiB, the limit for such a file.")
    return path


def visible(folder: Path) -> list[Path]:
    """List a folder in natural order, without what operating systems leave there."""
    stray = ("__MACOSX", "Thumbs.db", "desktop.ini")
    found = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name not in stray]
    return sorted(found, key=lambda path: (natural(path.name), path.name))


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


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a whole file, unpacking it if it is gzipped."""
    try:
        with existing(path, limit).open("rb") as file:
            if file.peek(2)[:2] != b"\x1f\x8b":
                return file.read()
            pieces, size = [], 0
            with gzip.open(file) as unpacked:
                while size <= limit and (piece := unpacked.read(1 << 26)):
                    pieces.append(piece)
                    size += len(piece)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"Could not read {path}, which may be cut off: {error}") from error
    if size > limit:
        raise ConfigError(f"{path} unpacks to more than {limit / GIB:g} GiB, the limit.")
    return b"".join(pieces)


def decode(content: bytes, path: Path) -> str:
    """Turn a text file's bytes into text."""
    text = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=10).best()
    if text is None:
        raise ConfigError(f"{path} is not text. Save it as UTF-8.")
    return str(text)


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
