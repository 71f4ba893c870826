"""Reads `--config FILE.yaml`: settings under their flags' names, and a list of models.

A setting's value stays the text that the user typed and is read as a flag's would be, so YAML's
guesses do no harm: `revision: 0123456` is not octal, and `served-model-name: no` is not false.
"""

import json
import re
from typing import Any

import yaml

from ebbtide.config.parsing.checking import Given, Layer, name_of
from ebbtide.config.parsing.values import MAX_DEPTH, MAX_ITEMS, parse_bool
from ebbtide.io.user_text import read_user_text
from ebbtide.types.errors import SettingsError

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
# Under this key `ebbtide config` records what the settings came to. It sets nothing.
RECORD_KEY = "effective"

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + name
    for name in ("null", "bool", "int", "float", "str", "timestamp", "value", "seq", "map")
}
# YAML allows a tab at the start of a blank line or a comment, and libyaml does not.
_TABS_BEFORE_NOTHING = re.compile(r"^\t[ \t]*(?=#|$)", re.MULTILINE)
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][+-]?\d+)?", re.ASCII)

Entries = dict[str, tuple[yaml.Node, yaml.Node]]  # a mapping's key and value nodes, by key


def read_config_file(path: str) -> tuple[Layer, list[Layer]]:
    """Returns its top level and each entry of its `models`. No name or value is checked here."""
    text = read_user_text(path, MAX_BYTES, "config file")
    text = _TABS_BEFORE_NOTHING.sub("", text)
    try:
        root = yaml.compose(text, Loader=_BoundedLoader)
        return ({}, []) if root is None or root.tag == _TAG + "null" else _layers(root, path)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = _without_values(error, text)
        if "\xa0" in text:
            problem += " (the file has no-break spaces, which YAML does not take for spaces)"
        raise SettingsError(f"{path}{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line_number = text.encode().count(b"\n", 0, error.position) + 1
        raise SettingsError(
            f"{path}, line {line_number}: found a control character; save the file as UTF-8 text"
        ) from None


def _without_values(error: yaml.MarkedYAMLError, text: str) -> str:
    """PyYAML quotes an alias or an anchor, which may be a key that starts with * or &."""
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if type(error) is yaml.MarkedYAMLError:  # one of ours
        return problem
    if error.problem_mark and text.startswith("\t", error.problem_mark.index):
        return "YAML does not allow a tab here; use spaces"
    if re.search("alias|anchor|tag|cannot start any token|block scalar|directive", problem):
        return (
            "put this value in quotes if it starts with a sign such as * & ! % @ | >. As an alias, "
            "it needs exactly one anchor above it"
        )
    return problem


def _problem(message: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=place.start_mark)


def _check_limits(depth: int, items: int, place: Any) -> None:
    if depth > MAX_DEPTH:
        raise _problem(f"values are nested more than {MAX_DEPTH} deep", place)
    if items > MAX_ITEMS:
        raise _problem(f"the file holds or refers to more than {MAX_ITEMS:,} values", place)


class _BoundedLoader(yaml.composer.Composer, yaml.CSafeLoader):
    """Stops as soon as the text, with its aliases written out, is too deep or too large.

    The parser is libyaml's, which allows tabs between tokens, as in JSON that is indented by tabs.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        super().__init__()
        self._depth = 0
        self._items = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._depth += 1
        self._items += 1
        _check_limits(self._depth, self._items, event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_copy(node, self._depth, event)
        return node

    def _count_copy(self, node: Any, depth: int, alias: yaml.AliasEvent) -> None:
        if node.end_mark is None:
            raise _problem("this alias is used inside itself", alias)
        # Long text counts for more, or a few aliases to it could stand for gigabytes.
        self._items += 1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0)
        _check_limits(depth, self._items, alias)
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else []
        for child in children:
            self._count_copy(child, depth + 1, alias)


def _layers(root: yaml.Node, path: str) -> tuple[Layer, list[Layer]]:
    entries = _entries(root, are_settings=True)
    if "version" in entries:
        _, version = entries.pop("version")
        if _text(version) not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
            message = f"this release reads config files of version {FORMAT_VERSION} only"
            raise _problem(message, version)
    if "models" not in entries:
        return _layer(entries, path), []
    key, models = entries.pop("models")
    if "model" in entries:
        raise _problem("give either model or models, not both", key)
    if not isinstance(models, yaml.SequenceNode) or not models.value:
        raise _problem("models must be a list, with a line `- model: NAME` for each", key)
    return _layer(entries, path), [_model(node, path) for node in models.value]


def _model(node: yaml.Node, path: str) -> Layer:
    is_name = isinstance(node, yaml.ScalarNode)
    entries = {"model": (node, node)} if is_name else _entries(node, are_settings=True)
    if "model" not in entries or not _text(entries["model"][1]):
        raise _problem("each entry of models needs `model: NAME`", node)
    return _layer(entries, path)


def _layer(entries: Entries, path: str) -> Layer:
    layer = {}
    for name, (key, node) in entries.items():
        value = _text(node)
        if name.startswith("no_") and value is not None:
            name, value = name.removeprefix("no_"), not _switch(node)
            if name in entries:
                raise _problem(f"{key.value} is already set, without its `no`; keep one", key)
        layer[name] = Given(value, f"{path}, line {key.start_mark.line + 1}")
    return layer


def _entries(node: yaml.Node, are_settings: bool) -> Entries:
    """A mapping's entries. Its own override those that it merges in with `<<`."""
    _check_tag(node)
    if not isinstance(node, yaml.MappingNode):
        raise _problem("expected settings as lines of `name: value`, such as `port: 8000`", node)
    merged: Entries = {}
    own: Entries = {}
    for key, value in node.value:
        if key.tag == _TAG + "merge":
            for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _entries(other, are_settings) | merged
            continue
        if not isinstance(key, yaml.ScalarNode):
            raise _problem("a key must be a plain name", key)
        name = name_of(key.value.strip().lower()) if are_settings else key.value
        if name in own:
            first = own[name][0].start_mark.line + 1
            raise _problem(f"{key.value[:80]} is already set on line {first}; keep one", key)
        own[name] = (key, value)
    return merged | own


def _text(node: yaml.Node) -> Any:
    """A setting's value: its text, a list of texts, or a JSON object."""
    _check_tag(node)
    if isinstance(node, yaml.SequenceNode):
        return [_text(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _json(node)
    return None if node.tag == _TAG + "null" else node.value


def _json(node: yaml.Node) -> Any:
    _check_tag(node)
    if isinstance(node, yaml.SequenceNode):
        return [_json(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key: _json(value) for key, (_, value) in _entries(node, are_settings=False).items()}
    if node.tag == _TAG + "bool":
        return _switch(node)
    is_unquoted = isinstance(node, yaml.ScalarNode) and not node.style
    if is_unquoted and _JSON_NUMBER.fullmatch(node.value):  # PyYAML takes 1e-5 for text
        return json.loads(node.value)
    if node.tag in (_TAG + "int", _TAG + "float"):
        return _yaml_number(node)
    return _text(node)


def _switch(node: yaml.Node) -> bool:
    try:
        return parse_bool(node.value)
    except ValueError as problem:
        raise _problem(f"this value {problem}", node) from None


def _yaml_number(node: yaml.Node) -> Any:
    """Reads the spellings that JSON lacks, such as `.5` and `10_000`."""
    try:
        return int(node.value) if node.tag == _TAG + "int" else float(node.value)
    except ValueError:
        return node.value


def _check_tag(node: yaml.Node) -> None:
    if node.tag not in _PLAIN_TAGS:
        raise _problem("a tag is not supported; put a value that starts with ! in quotes", node)
