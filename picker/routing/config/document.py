"""From a file's bytes to a tree of YAML nodes, which unlike values know their line."""

import json
import re
from collections.abc import Iterable
from difflib import get_close_matches

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

MAX_FILE_BYTES = 1 << 20  # as much as a ConfigMap holds
_MERGE_KEY = "<<"
_SPACE_INDENT = re.compile(r"^\t*( +)[^\s#]", re.MULTILINE)


class ConfigError(Exception):
    """One line that names the place and the cause."""


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:80] + "...")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message, or nothing."""
    by_lower = {each.lower(): each for each in known}
    close = get_close_matches(word[:80].lower(), by_lower, n=1)
    return f"; did you mean {quote(by_lower[close[0]])}?" if close else ""


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.tag == "tag:yaml.org,2002:null"


def line_of(node: Node) -> str:
    return f"line {node.start_mark.line + 1}"


def parse(data: bytes) -> Node:
    documents = [node for node in _compose(_decode(data)) if not is_null(node)]
    if not documents:
        raise ConfigError("the file is empty; it needs at least 'apiVersion' and 'kind'")
    if len(documents) > 1:
        raise ConfigError(f"{line_of(documents[1])}: a second YAML document begins; only one is allowed")
    _check_keys(documents[0])
    return documents[0]


def entries(mapping: MappingNode) -> dict[str, Node]:
    """Its own keys first, then those that it merges with '<<'."""
    found: dict[str, Node] = {}
    pending: list[Node] = [mapping]
    seen: set[Node] = set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if not isinstance(node, MappingNode):
            raise ConfigError(f"{line_of(node)}: '<<' can merge only mappings")
        for key, value in node.value:
            if key.value != _MERGE_KEY:
                found.setdefault(key.value, value)
            else:
                pending += reversed(value.value) if isinstance(value, SequenceNode) else [value]
    return found


def _decode(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError("the file is larger than 1 MiB")
    # A stray byte is harmless in a comment, and elsewhere it is reported with its line.
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = text.replace("\ufeff", "").replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")
    return text.expandtabs(_tab_width(text))  # PyYAML refuses tabs even where JSON allows them


def _tab_width(text: str) -> int:
    """Editors write a tab wherever one fits, so it is wider than any run of spaces that they left."""
    widest = max(map(len, _SPACE_INDENT.findall(text)), default=0)
    return next((width for width in (2, 4) if width > widest), 8)


def _compose(text: str) -> list[Node]:
    try:
        return list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"line {line}: not valid YAML or JSON: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"line {line}: not valid YAML or JSON: it has a control character") from None
    except (ValueError, OverflowError):  # PyYAML does not check the range of an escape
        raise ConfigError("not valid YAML or JSON: a number or an escape is out of range") from None
    except RecursionError:
        raise ConfigError("the file is nested too deeply") from None


def _check_keys(root: Node) -> None:
    pending = [root]
    seen: set[Node] = set()  # aliases can repeat a node without end
    while pending:
        if (node := pending.pop()) in seen or isinstance(node, ScalarNode):
            continue
        seen.add(node)
        if isinstance(node, SequenceNode):
            pending += node.value
            continue
        names: set[str] = set()
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise ConfigError(
                    f"{line_of(key)}: a key must be plain text; is this an unrendered template?"
                )
            if key.value in names:
                raise ConfigError(f"{line_of(key)}: the key {quote(key.value)} is given twice")
            names.add(key.value)
            pending.append(value)
