"""Endpoints given by hand: the --endpoints list, and a file of plain lines, YAML or JSON."""

import json
import re
from collections.abc import Iterable, Iterator

from picker.pool.address import EndpointsError, format_address, parse_address
from picker.pool.endpoints_yaml import read_yaml_endpoints
from picker.pool.spec import EndpointSpec

__all__ = ["EndpointsError", "format_address", "parse_address", "parse_endpoint_list", "parse_endpoints_file"]

MAX_FILE_BYTES = 4 * 1024 * 1024

_SEPARATORS = re.compile(r"[\s,;]+")
_SLASH_COMMENT = re.compile(r"^[ \t]*//", re.MULTILINE)
# How YAML or JSON can begin and an address cannot. "[::1]:8000" is an address, not a list.
_STRUCTURE = re.compile(r"""[-{%]|\[(?![^\]\s"']*\]:)|["']?[\w.-]+["']?\s*:(?:[\s\[]|$)""")


def parse_endpoint_list(text: str) -> list[EndpointSpec]:
    return _distinct(_read_addresses(text))


def parse_endpoints_file(data: bytes) -> list[EndpointSpec]:
    """In the file's order. Of entries with the same address the first counts."""
    text = _SLASH_COMMENT.sub("#", _decode(data))
    lines = [line.partition("#")[0].strip() for line in text.split("\n")]
    if _STRUCTURE.match(next(filter(None, lines), "")):
        return _distinct(read_yaml_endpoints(text))
    return _distinct(_read_lines(lines))


def _decode(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise EndpointsError(f"the file is larger than {MAX_FILE_BYTES >> 20} MiB")
    # A stray byte is harmless in a comment, and in an address it is reported with its line.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Files joined end to end have byte order marks in the middle, and web pages lend no-break spaces.
    text = text.replace("\ufeff", "").replace("\xa0", " ")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_lines(lines: list[str]) -> Iterator[EndpointSpec]:
    for number, line in enumerate(lines, start=1):
        try:
            yield from _read_addresses(line)
        except EndpointsError as cause:
            raise EndpointsError(f"line {number}: {cause}") from None


def _read_addresses(text: str) -> Iterator[EndpointSpec]:
    for word in filter(None, _SEPARATORS.split(text)):
        yield EndpointSpec(format_address(*parse_address(word.strip("\"'"))))


def _distinct(specs: Iterable[EndpointSpec]) -> list[EndpointSpec]:
    by_address: dict[str, EndpointSpec] = {}
    for spec in specs:
        by_address.setdefault(spec.address, spec)
    return list(by_address.values())
