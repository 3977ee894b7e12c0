"""The YAML or JSON form of the endpoints file, which is also llm-d's file-discovery format.

It is read as a tree of nodes, not of values: nodes know their line, and keep `no` and `1.10` as written.
"""

import re

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from picker.pool.address import EndpointsError, format_address, parse_address, quote
from picker.pool.spec import EndpointSpec

FORMAT_VERSION = 1
DEFAULT_NAMESPACE = "default"
MAX_KEYS = 256  # in one mapping, merged ones included

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
# YAML would take the brackets of "- [::1]:8000" for a list.
_BARE_IPV6 = re.compile(r"^( *(?:- +)?(?:-|address:) +)(\[[0-9a-fA-F.]*:[0-9a-fA-F:.]*\](?::\d+)?)", re.M)


def read_yaml_endpoints(text: str) -> list[EndpointSpec]:
    try:
        return [_read_entry(entry) for entry in _entries(_compose(text))]
    except RecursionError:
        raise EndpointsError("the file is nested too deeply") from None


def _compose(text: str) -> Node | None:
    # PyYAML refuses tabs even where JSON allows them. Expanded, they keep any consistent indentation.
    text = _BARE_IPV6.sub(r'\1"\2"', text.expandtabs())
    try:
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise EndpointsError(f"line {line}: not valid YAML or JSON: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise EndpointsError(f"line {line}: not valid YAML or JSON: it has a control character") from None
    except (ValueError, OverflowError):  # PyYAML does not check the range of an escape
        raise EndpointsError("not valid YAML or JSON: a number or an escape is out of range") from None
    if len(documents) > 1:
        raise _error(documents[1], "a second YAML document begins; put all endpoints in one list")
    return documents[0] if documents else None


def _entries(root: Node | None) -> list[Node]:
    if root is not None and not isinstance(root, SequenceNode):
        fields = _mapping(root, "the file")
        _check_version(fields.get("version"))
        if "endpoints" not in fields:
            raise _error(root, "expected a list under the key 'endpoints', or lines of host:port")
        root = fields["endpoints"]
    if root is None or _is_null(root):
        return []
    if not isinstance(root, SequenceNode):
        raise _error(root, "'endpoints' must be a list")
    return [entry for entry in root.value if not _is_null(entry)]


def _check_version(node: Node | None) -> None:
    version = _text(node, "'version'")
    if node is not None and version not in ("", f"{FORMAT_VERSION}", f"{FORMAT_VERSION}.0"):
        cause = f"format version {quote(version)} is not supported"
        raise _error(node, f"{cause}; this release of Tokenway reads version {FORMAT_VERSION}")


def _read_entry(entry: Node) -> EndpointSpec:
    if isinstance(entry, ScalarNode):
        return EndpointSpec(_address(entry, entry.value))
    fields = _mapping(entry, "an endpoint")
    host, port, name, namespace = (
        _text(fields.get(key), repr(key)) for key in ("address", "port", "name", "namespace")
    )
    if not host:
        raise _error(entry, "the endpoint has no 'address'")
    labels = _mapping(fields.get("labels"), "'labels'")
    return EndpointSpec(
        address=_address(entry, _joined(host, port.removesuffix(".0"))),
        uid=f"{namespace or DEFAULT_NAMESPACE}/{name}" if name else "",
        labels={key: _text(value, f"label {quote(key)}") for key, value in labels.items()},
        name=name,
        namespace=(namespace or DEFAULT_NAMESPACE) if name else namespace,
    )


def _joined(host: str, port: str) -> str:
    if not port:
        return host
    is_bare_ipv6 = host.count(":") > 1 and "[" not in host and "/" not in host
    return f"[{host}]:{port}" if is_bare_ipv6 else f"{host.rstrip('/')}:{port}"


def _address(entry: Node, text: str) -> str:
    try:
        return format_address(*parse_address(text))
    except EndpointsError as cause:
        raise _error(entry, str(cause)) from None


def _mapping(node: Node | None, what: str) -> dict[str, Node]:
    if node is None or _is_null(node):
        return {}
    if not isinstance(node, MappingNode):
        raise _error(node, f"{what} must be a mapping of keys to values")
    fields: dict[str, Node] = {}
    for key, value in node.value:
        if (name := _text(key, "a key")) in fields:
            raise _error(key, f"the key {quote(name)} is given twice")
        fields[name] = value
    if any(key.tag == _MERGE_TAG for key, _ in node.value):
        merged = fields.pop("<<", None)
        if isinstance(merged, SequenceNode):  # lists of merges can nest into exponential work
            raise _error(merged, "'<<' can merge only one mapping")
        fields = _mapping(merged, "what '<<' merges") | fields
    if len(fields) > MAX_KEYS:
        raise _error(node, f"{what} has more than {MAX_KEYS} keys")
    return fields


def _text(node: Node | None, what: str) -> str:
    if node is None or _is_null(node):
        return ""
    if not isinstance(node, ScalarNode):
        raise _error(node, f"{what} must be a single value")
    # JSON spells some characters as surrogate pairs, which PyYAML leaves unjoined.
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip()


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.tag == _NULL_TAG


def _error(node: Node, cause: str) -> EndpointsError:
    return EndpointsError(f"line {node.start_mark.line + 1}: {cause}")
