import fnmatch
import json
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import errors as hub_errors

from backend.errors import StartupError
from backend.model.checkpoint import resolve_checkpoint
from tests.backend.model.support import edit_config, load, save_tiny_model


def refusal(action, *args):
    with pytest.raises(StartupError) as caught:
        action(*args)
    assert "\n" not in str(caught.value)
    return str(caught.value)


class Hub:
    """Serves one folder into a cache with the real layout, and notes which files were asked for."""

    def __init__(self, repository, cache):
        self.repository, self.fetched = repository, []
        self._root = cache / "models--acme--tiny"

    def hf_hub_download(self, model, name):
        return str(self.snapshot_download(model, revision="c0ffee", allow_patterns=[name]) / name)

    def snapshot_download(self, model, *, revision, allow_patterns):
        snapshot = self._root / "snapshots" / revision
        snapshot.mkdir(parents=True, exist_ok=True)
        (self._root / "refs").mkdir(exist_ok=True)
        (self._root / "refs" / "main").write_text(revision)
        for file in self.repository.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                self.fetched.append(file.name)
                shutil.copy(file, snapshot)
        return snapshot


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "repository", tmp_path / "cache")
    save_tiny_model(hub.repository, shard_size="60KB")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    (hub.repository / "chat_template.jinja").write_text("")
    needed = sorted(file.name for file in hub.repository.iterdir())
    for name in ["pytorch_model.bin", "consolidated.safetensors", "modeling_tiny.py", "model.gguf"]:
        (hub.repository / name).write_text("")
    folder = resolve_checkpoint("acme/tiny")
    assert resolve_checkpoint("acme/tiny") == folder
    assert sorted(hub.fetched) == needed


def test_an_interrupted_download_is_completed(hub):
    shard = next(resolve_checkpoint("acme/tiny").glob("*.safetensors"))
    shard.unlink()
    resolve_checkpoint("acme/tiny")
    assert shard.is_file()


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.repository, model_type="gpt2", architectures=["GPT2LMHeadModel"])
    assert "GPT2LMHeadModel" in refusal(resolve_checkpoint, "acme/tiny")
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (hub_errors.GatedRepoError("401", response=mock.MagicMock()), "gated"),
        (hub_errors.RepositoryNotFoundError("404", response=mock.MagicMock()), "no such model"),
        (hub_errors.RemoteEntryNotFoundError("404", response=mock.MagicMock()), "no config.json"),
        (hub_errors.LocalEntryNotFoundError("offline"), "unreachable"),
        (OSError("No space\nleft on device"), "No space left on device"),
    ],
)
def test_hub_failures_are_one_line_with_the_name_and_the_cause(hub, monkeypatch, error, words):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    message = refusal(resolve_checkpoint, "acme/tiny")
    assert "acme/tiny" in message
    assert words in message


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./missing", "a/b/c", "two words"])
def test_what_cannot_be_a_hub_name_is_not_looked_up(hub, name):
    assert "neither a folder nor" in refusal(resolve_checkpoint, name)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma2", "architectures": None}, "gemma2"),
        ({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, "Qwen3MoeForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, "layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(folder, changes, words):
    edit_config(folder, **changes)
    assert words in refusal(resolve_checkpoint, str(folder))


@pytest.mark.parametrize(
    ("name", "words"),
    [("config.json", "config.json"), ("model.safetensors", "pickled"), ("tokenizer.json", "no tokenizer")],
)
def test_a_missing_file_is_named(folder, name, words):
    (folder / name).rename(folder / "pytorch_model.bin")
    assert words in refusal(resolve_checkpoint, str(folder))


@pytest.mark.parametrize("shard", ["../model.safetensors", "pytorch_model.bin", "absent.safetensors"])
def test_an_index_may_name_only_safetensors_beside_it(folder, shard):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"lm_head.weight": shard}})
    )
    assert shard in refusal(resolve_checkpoint, str(folder))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    assert name in refusal(load, folder)


@pytest.mark.parametrize(
    ("replacement", "words"),
    [(None, "lack"), (torch.ones(7), "shape (7,)"), (torch.ones(48, dtype=torch.int8), "quantised")],
)
def test_a_missing_or_wrong_tensor_is_named(folder, replacement, words):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes()) | {
        "model.norm.weight": replacement
    }
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    message = refusal(load, folder)
    assert "model.norm.weight" in message
    assert words in message


def test_resolving_does_not_import_torch(folder):
    code = (
        "import sys; from backend.model.checkpoint import resolve_checkpoint; "
        "resolve_checkpoint(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, str(folder)], check=True)
