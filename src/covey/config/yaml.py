"""YAML 1.2 in and out, within limits that no real config reaches."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from covey.config.base import Anchored
from covey.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 500_000


class _Constructor(SafeConstructor):
    folder: Path | None = None

    def text(self, node: ScalarNode) -> str:
        text: str = self.construct_scalar(node)
        if self.folder is not None:
            text = Anchored(text)
            text.folder = self.folder
        return text


# YAML 1.2 has no dates: a run named 2025-01-31 is text.
for _tag in ("str", "timestamp"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.text)


def read(path: Path, limited: bool = True) -> Any:
    """Read a file. Its text is anchored, so that paths are relative to the file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1 if limited else -1)
    except OSError as error:
        raise ConfigError(f"Could not read the config {path}: {error.strerror}.") from error
    if limited and len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config.")
    return parse(content, str(path), path.absolute().parent)


def parse(content: str | bytes, where: str, folder: Path | None = None) -> Any:
    """Parse one document. Errors begin with `where`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.constructor.folder = folder
    try:
        node = yaml.compose(content)
        if node is None:
            return None
        _measure(node, where, 0, {})
        return yaml.constructor.construct_document(node)
    except ConfigError:
        raise
    except RecursionError:
        raise _too_deep(where) from None
    except ReaderError as error:
        raise ConfigError(
            f"{where} is not UTF-8 text: {error.reason} at position {error.position}. "
            "Save it as UTF-8."
        ) from error
    except MarkedYAMLError as error:
        raise ConfigError(_explain(error, where)) from error
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        # ruamel lets Python's own errors out for a bad number, tag, key or version.
        raise ConfigError(f"{where} is not valid YAML: {error}") from error


def _measure(node: Node, where: str, depth: int, sizes: dict[int, int]) -> int:
    """Count the values that a node expands to, before any alias is expanded."""
    if depth > MAX_DEPTH:
        raise _too_deep(where)
    if isinstance(node, ScalarNode):
        return 1
    if id(node) not in sizes:
        children = node.value
        if isinstance(node, MappingNode):
            _refuse_repeats([key for key, _ in node.value], where)
            children = [child for pair in node.value for child in pair]
        sizes[id(node)] = 1 + sum(_measure(child, where, depth + 1, sizes) for child in children)
    if sizes[id(node)] > MAX_VALUES:
        raise ConfigError(f"{where} expands to more than {MAX_VALUES:,} values, the limit.")
    return sizes[id(node)]


def _refuse_repeats(keys: list[Node], where: str) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        line = key.start_mark.line + 1
        if not isinstance(key, ScalarNode):
            raise ConfigError(f"{where}, line {line}: a key should be a word, not a collection.")
        if key.value in lines:
            raise ConfigError(
                f"{where}, line {line}: the key {key.value} is given twice, "
                f"first on line {lines[key.value]}. Remove one."
            )
        lines[key.value] = line


def _too_deep(where: str) -> ConfigError:
    return ConfigError(f"{where} is nested more than {MAX_DEPTH} levels deep, the limit.")


def _explain(error: MarkedYAMLError, where: str) -> str:
    mark = error.problem_mark or error.context_mark
    problem = ", ".join(filter(None, [error.context, error.problem]))
    hint = ""
    if "'\\t'" in problem:
        hint = " Use spaces, not tabs."
    elif "alias" in problem:
        hint = " Put text that starts with * in quotes."
    elif "mapping values" in problem or "block" in problem:
        hint = " Check the indentation, and that each key is followed by a colon and a space."
    return f"{where}, line {mark.line + 1}, column {mark.column + 1}: {problem}.{hint}"


class _Representer(SafeRepresenter):
    def number(self, value: float) -> ScalarNode:
        node: ScalarNode = self.represent_float(value)
        if "." not in node.value:  # YAML 1.1 readers, such as PyYAML, take 1e-05 for text.
            node.value = node.value.replace("e", ".0e")
        return node


_Representer.add_representer(float, _Representer.number)


def write(tree: object) -> str:
    """Give plain values as YAML, with keys in their order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.default_flow_style = False
    yaml.width = MAX_BYTES
    text = io.StringIO()
    yaml.dump(tree, text)
    return text.getvalue()
