import pytest
import torch

from tests.backend.model.support import save_tiny_model


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Tiny tensors gain nothing from threads, and on a busy machine they lose a great deal."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def mixed_windows(tmp_path_factory):
    """The folder and the reference of a model with one full and two sliding layers."""
    folder = tmp_path_factory.mktemp("model")
    settings = {"head_dim": 16, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    return folder, save_tiny_model(folder, "qwen3", **settings)


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path)
    return tmp_path
