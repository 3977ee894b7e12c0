"""From a hub name or a folder to a local folder that is known to hold a model we can run."""

import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from backend.errors import StartupError
from backend.model.config import read_config, read_json_object

log = logging.getLogger(__name__)

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    _SHARD_INDEX,
)


def resolve_checkpoint(model: str) -> Path:
    """A model that is complete in the hub's cache is used as it is, with no network request."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return _checked(path)
    try:
        cached = _from_cache(model)
    except hub_errors.HFValidationError as error:
        raise StartupError(f"model {model!r} is neither a folder nor a Hugging Face model name") from error
    return cached or _checked(_download(model))


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in _weight_names(folder)]
    if files == [folder / _SINGLE_FILE] and not files[0].is_file():
        raise StartupError(f"{folder} has no {_SINGLE_FILE}; pickled and GGUF weights are never loaded")
    for file in files:
        if not file.is_file():
            raise StartupError(f"{folder} lacks the weight shard {file.name}")
    return files


def _weight_names(folder: Path) -> list[str]:
    index = folder / _SHARD_INDEX
    if (folder / _SINGLE_FILE).is_file() or not index.is_file():
        return [_SINGLE_FILE]
    weight_map = read_json_object(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise StartupError(f"{index} names {name!r}, which is not a safetensors file beside it")
    return names


def _checked(folder: Path) -> Path:
    read_config(folder)
    weight_files(folder)
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        raise StartupError(f"{folder} has no tokenizer (one of {', '.join(_VOCABULARIES)})")
    return folder


def _from_cache(model: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(model, "config.json")
    if not isinstance(config, str):
        return None
    try:
        return _checked(Path(config).parent)
    except StartupError:
        return None  # perhaps half downloaded; if it is something worse, the download says so


def _download(model: str) -> Path:
    try:
        return _fetch(model)
    except StartupError:
        raise
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        raise StartupError(f"cannot get model {model!r}: {_explain(error)}") from error


def _fetch(model: str) -> Path:
    folder = Path(huggingface_hub.hf_hub_download(model, "config.json")).parent
    read_config(folder)
    log.info("downloading model", extra={"model": model})
    # A snapshot's folder is named after its commit. Weights come last, so that a cache which has
    # them has everything.
    commit = folder.name
    huggingface_hub.snapshot_download(model, revision=commit, allow_patterns=list(_SMALL_FILES))
    huggingface_hub.snapshot_download(model, revision=commit, allow_patterns=_weight_names(folder))
    return folder


def _explain(error: Exception) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return "it is gated; accept its licence on Hugging Face and set HF_TOKEN"
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return "there is no such folder, and no such model on Hugging Face (a private one needs HF_TOKEN)"
    if isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.OfflineModeIsEnabled):
        return "there is no such folder or cached model, and Hugging Face is unreachable or refuses it"
    if isinstance(error, hub_errors.EntryNotFoundError):
        return "Hugging Face has no config.json under that name"
    return " ".join(str(error).split()) or type(error).__name__
