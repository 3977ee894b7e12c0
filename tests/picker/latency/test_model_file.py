import json
import os

import numpy as np
import pytest

from picker.errors import StartupError
from picker.latency.features import FeatureSet
from picker.latency.model_file import VERSION, load_models, save_models
from tests.picker.latency.traffic import rows, snapshots, trained


@pytest.fixture(scope="module")
def models():
    return trained().models


@pytest.fixture
def path(tmp_path, models):
    save_models(tmp_path / "model.json", FeatureSet(), models)
    return tmp_path / "model.json"


def test_a_loaded_model_predicts_the_same(path, models):
    loaded, asked = load_models(path, FeatureSet()), snapshots(rows(50, 1))
    for measure, model in models.items():
        assert np.array_equal(loaded[measure].predict(asked), model.predict(asked))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "is corrupt"),
        (lambda text: "", "is corrupt"),
        (lambda text: text.replace('"roots":[0', '"roots":[999999'), "is corrupt"),
        (lambda text: json.dumps(json.loads(text) | {"version": VERSION + 1, "models": 1}), "has version"),
        (lambda text: text.replace('"decode_tokens_in_flight",', ""), "other features"),
    ],
)
def test_an_unusable_file_is_named_with_its_problem(path, spoil, message):
    path.write_text(spoil(path.read_text()))
    with pytest.raises(StartupError, match=f"model.json .*{message}"):
        load_models(path, FeatureSet())


def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch):
    def full(_):
        raise OSError("no space")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError):
        save_models(path, FeatureSet(), {})
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before
