"""From the bytes of a YAML or JSON file to a tree of nodes.

Unlike values, nodes know their line, and keep `no` and `1.10` as written.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

_MERGE_KEY = "<<"
_INVALID = "not valid YAML or JSON"
_SPACE_INDENT = re.compile(r"^\t*( +)[^\s#]", re.MULTILINE)
_TAB_INDENT = re.compile(r"^ *\t[ \t]*[^\s#]", re.MULTILINE)
_SLASH_COMMENT = re.compile(r"^[ \t]*//", re.MULTILINE)


class FileFormatError(Exception):
    """One line that names the place and the cause."""

    def __init__(self, message: str, *, discreet: str = "") -> None:
        super().__init__(message)
        self.discreet = discreet or message  # quotes nothing, for a file that holds secrets


def error_at(node: Node, cause: str) -> FileFormatError:
    return FileFormatError(f"{line_of(node)}: {cause}")


def line_of(node: Node) -> str:
    return f"line {node.start_mark.line + 1}"


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.tag == "tag:yaml.org,2002:null"


def decode(data: bytes, max_bytes: int) -> str:
    if len(data) > max_bytes:
        raise FileFormatError(f"the file is larger than {max_bytes >> 20} MiB")
    # A stray byte is harmless in a comment, and elsewhere it is reported with its line.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Files joined end to end have byte order marks in the middle, and web pages lend no-break spaces.
    text = text.replace("\ufeff", "").replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")
    if text.lstrip().startswith("```"):
        raise FileFormatError("the file is in a Markdown code fence: remove the lines of backticks")
    return _SLASH_COMMENT.sub("#", text)


def compose(text: str) -> Node | None:
    """None for an empty file."""
    documents = [node for node in _documents(text) if not is_null(node)]
    if not documents:
        return None
    if len(documents) > 1:
        raise error_at(documents[1], "a second YAML document begins; only one is allowed")
    for node in _walk(documents[0]):
        if isinstance(node, MappingNode):
            _check_keys(node)
        elif isinstance(node, ScalarNode):
            # JSON spells some characters as surrogate pairs, which PyYAML leaves apart.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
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
        for key, value in node.value:
            if key.value == _MERGE_KEY:
                pending += reversed(_merged(value))
            else:
                found.setdefault(key.value, value)
    return found


def fields_of(node: Node | None, what: str) -> dict[str, Node]:
    if node is None or is_null(node):
        return {}
    if not isinstance(node, MappingNode):
        raise error_at(node, f"{what} must be a mapping of keys to values")
    return entries(node)


def text_of(node: Node | None, what: str) -> str:
    if node is None or is_null(node):
        return ""
    if not isinstance(node, ScalarNode):
        raise error_at(node, f"{what} must be a single value")
    return str(node.value).strip()


def _tab_width(text: str) -> int:
    """Editors write a tab wherever one fits, so it is wider than any run of spaces that they left."""
    widest = max(map(len, _SPACE_INDENT.findall(text)), default=0)
    return next((width for width in (2, 4) if width > widest), 8)


def _documents(text: str) -> list[Node]:
    spaced = text.expandtabs(_tab_width(text))  # PyYAML refuses tabs even where JSON allows them
    try:
        return list(yaml.compose_all(spaced, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        invalid = f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {_INVALID}"
        hint = _mixed_indents(text)
        raise FileFormatError(f"{invalid}: {error.problem}{hint}", discreet=invalid + hint) from None
    except yaml.reader.ReaderError as error:
        line = spaced.count("\n", 0, error.position) + 1
        raise FileFormatError(f"line {line}: {_INVALID}: it has a control character") from None
    except (ValueError, OverflowError):  # PyYAML does not check the range of an escape
        raise FileFormatError(f"{_INVALID}: a number or an escape is out of range") from None
    except RecursionError:
        raise FileFormatError("the file is nested too deeply") from None


def _mixed_indents(text: str) -> str:
    """The end of a message, or nothing."""
    if (tabbed := _TAB_INDENT.search(text)) is None or not _SPACE_INDENT.search(text):
        return ""
    line = text.count("\n", 0, tabbed.start()) + 1
    return f"; line {line} is indented with a tab, and others with spaces"


def _walk(root: Node) -> Iterator[Node]:
    pending = [root]
    seen: set[Node] = set()  # aliases can repeat a node without end
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        yield node
        if isinstance(node, MappingNode):
            pending += chain.from_iterable(node.value)
        elif isinstance(node, SequenceNode):
            pending += node.value


def _check_keys(mapping: MappingNode) -> None:
    names: set[str] = set()
    for key, value in mapping.value:
        if not isinstance(key, ScalarNode):
            raise error_at(key, "a key must be plain text; is this an unrendered template?")
        if key.value in names:
            message = f"{line_of(key)}: the key {key.value[:80]!r} is given twice"
            raise FileFormatError(message, discreet=f"{line_of(key)}: a field is given twice")
        names.add(key.value)
        if key.value == _MERGE_KEY and not all(isinstance(each, MappingNode) for each in _merged(value)):
            raise error_at(value, "'<<' can merge only mappings")


def _merged(value: Node) -> list[Node]:
    return value.value if isinstance(value, SequenceNode) else [value]
