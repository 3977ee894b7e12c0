"""Models on disk: versioned JSON that holds only numbers, replaced atomically."""

import os
import tempfile
from pathlib import Path

import msgspec

from picker.errors import StartupError
from picker.latency.features import SWITCH_NAMES, FeatureSet, Measure
from picker.latency.forest import Forest, Nodes
from picker.latency.model import LatencyModel, Scalars
from picker.latency.predictor import Models

FORMAT = "tokenway-latency-model"
VERSION = 1  # raise it when a feature or a stored number changes its meaning


class _Header(msgspec.Struct):
    format: str
    version: int


class _Stored(msgspec.Struct):
    scalars: Scalars
    centre: Nodes
    tail: Nodes


class _File(_Header):
    features: tuple[str, ...]
    models: dict[Measure, _Stored]


def load_models(path: Path, features: FeatureSet) -> Models:
    """Empty if there is no file. One that cannot be used raises StartupError, so it is never overwritten."""
    try:
        return _decode(path.read_bytes(), features)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise StartupError(f"cannot read the model file {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        problem = f"is corrupt ({error})"
    except ValueError as error:
        problem = str(error)
    raise StartupError(f"the model file {path} {problem}: move it away, or give another --model-file")


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise StartupError(f"cannot write the model file {path} (--model-file): {error.strerror}") from None


def encode_models(features: FeatureSet, models: Models) -> bytes:
    stored = {
        name: _Stored(each.scalars, each.centre.nodes, each.tail.nodes) for name, each in models.items()
    }
    return msgspec.json.encode(_File(FORMAT, VERSION, features.names, stored))


def save_models(path: Path, features: FeatureSet, models: Models) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(encode_models(features, models))
            file.flush()
            os.fsync(descriptor)  # or a power cut could leave the new name on an empty file
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _decode(data: bytes, features: FeatureSet) -> Models:
    header = msgspec.json.decode(data, type=_Header)
    if header.format != FORMAT:
        raise ValueError("is not a Tokenway latency model")
    if header.version != VERSION:
        raise ValueError(f"has version {header.version}, and this Tokenway reads version {VERSION}")
    file = msgspec.json.decode(data, type=_File)
    if file.features != features.names:
        raise ValueError(f"was trained on other features (has {SWITCH_NAMES[0]} changed?)")
    forests = [nodes for stored in file.models.values() for nodes in (stored.centre, stored.tail)]
    if not all(nodes.fit_together(len(features.names)) for nodes in forests):
        raise ValueError("is corrupt (a tree points outside itself)")
    return {
        measure: LatencyModel(measure, features, stored.scalars, Forest(stored.centre), Forest(stored.tail))
        for measure, stored in file.models.items()
    }
