"""The project that `covey init` writes."""

from __future__ import annotations

import json
from importlib.resources import files
from pathlib import Path

from covey.config.reference import json_schema
from covey.errors import ConfigError


def write_project(folder: Path) -> None:
    """Write the files, unless one of them is there already."""
    names = ("config.yaml", "model.py", "data.py")
    texts = {name: files(__name__).joinpath(f"{name}.txt").read_text("utf-8") for name in names}
    if there := [name for name in names if (folder / name).exists()]:
        raise ConfigError(f"{folder / there[0]} exists already. Give covey init another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (texts | {"covey.schema.json": json.dumps(json_schema())}).items():
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"Could not write to {folder}: {error.strerror}.") from error
