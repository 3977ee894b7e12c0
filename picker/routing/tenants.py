"""The operator's file of API keys, and the tenant and priority that each stands for."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from picker.errors import StartupError

MAX_TENANT_LENGTH = 128
_VERSION = 1
_ACCOUNT_FIELDS = ("tenant", "objective", "priority")


class Account(NamedTuple):
    tenant: str = ""
    objective: str = ""
    priority: int | None = None  # None leaves it to the objective


@dataclass(frozen=True, slots=True)
class KeyTenants:
    by_digest: Mapping[str, Account] = field(repr=False)
    default: Account  # for any other key, or none

    def account_of(self, key: str) -> Account:
        return self.by_digest.get(_digest(key), self.default)


def read_key_tenants(path: Path) -> KeyTenants:
    """Raises StartupError, which never quotes the file: any part of it may be a key."""
    try:
        return _key_tenants(yaml.safe_load(path.read_bytes()))
    except OSError as error:
        cause = error.strerror
    except yaml.MarkedYAMLError as error:
        cause = "not valid YAML" + (f" at line {error.problem_mark.line + 1}" if error.problem_mark else "")
    except _FormatError as error:
        cause = str(error)
    except (yaml.YAMLError, ValueError, RecursionError):
        cause = "not valid YAML"
    raise StartupError(f"{path}: {cause}")


class _FormatError(Exception):
    pass


def _key_tenants(document: object) -> KeyTenants:
    root = _mapping(document, "the file", ("version", "keys", "default"))
    if root.get("version") != _VERSION:
        raise _FormatError(f"needs 'version: {_VERSION}'")
    if not isinstance(root.get("keys"), list):
        raise _FormatError("'keys' must be a list")
    accounts: dict[str, Account] = {}
    for index, item in enumerate(root["keys"]):
        place = f"keys[{index}]"
        entry = _mapping(item, place, ("key", "sha256", *_ACCOUNT_FIELDS))
        key, digest = _text(entry, "key", place), _text(entry, "sha256", place).lower()
        if bool(key) == bool(digest):
            raise _FormatError(f"{place} needs either 'key' or 'sha256'")
        if digest and not re.fullmatch("[0-9a-f]{64}", digest):
            raise _FormatError(f"{place}.sha256 must be 64 hexadecimal digits")
        if (digest := digest or _digest(key)) in accounts:
            raise _FormatError(f"{place} repeats an earlier key")
        accounts[digest] = _account(entry, place)
        if not accounts[digest].tenant:
            raise _FormatError(f"{place} needs 'tenant'")
    default = _mapping(root.get("default") or {}, "default", _ACCOUNT_FIELDS)
    return KeyTenants(accounts, _account(default, "default"))


def _account(entry: dict[str, Any], place: str) -> Account:
    priority, objective = entry.get("priority"), _text(entry, "objective", place)
    if priority is not None and type(priority) is not int:
        raise _FormatError(f"{place}.priority must be a whole number")
    if priority is not None and objective:
        raise _FormatError(f"{place} may have 'objective' or 'priority', not both")
    return Account(_text(entry, "tenant", place)[:MAX_TENANT_LENGTH], objective, priority)


def _mapping(value: object, place: str, names: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict) or not set(value) <= set(names):
        raise _FormatError(f"{place} must be a mapping with only these fields: {', '.join(names)}")
    return value


def _text(entry: dict[str, Any], name: str, place: str) -> str:
    if not isinstance(value := entry.get(name, ""), str):
        raise _FormatError(f"{place}.{name} must be text: put it in quotes")
    return value.strip()


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
