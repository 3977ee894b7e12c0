import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from backend.errors import StartupError
from backend.model import device, host, linear, sizing
from backend.model.config import read_config
from tests.backend.model.support import BLOCK_SIZE, edit_config, generate, load, save_tiny_model

BLOCK_BYTES = BLOCK_SIZE * 3 * 2 * 2 * 8 * 4  # layers, keys and values, kv heads, head size, float32
GIB = 1 << 30


def test_the_cache_and_swap_space_are_sized_in_whole_blocks(folder):
    sizes = {"kv_cache_bytes": 10 * BLOCK_BYTES + 1, "swap_space_bytes": 4 * BLOCK_BYTES - 1}
    limits = load(folder, num_blocks=None, **sizes).limits
    assert (limits.num_blocks, limits.num_host_blocks, limits.max_model_len) == (10, 3, 10 * BLOCK_SIZE)
    assert load(folder, num_blocks=5, **sizes).limits.num_blocks == 5
    assert load(folder, num_blocks=1, block_size=1, swap_space_bytes=0).limits.num_host_blocks == 0


@pytest.mark.parametrize(
    ("scaling", "longest"),
    [
        (None, 1024),
        ({"type": "dynamic", "factor": 4}, 1024),
        ({"type": "linear", "factor": 4}, 4096),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}, 2048),
        ({"type": "llama3", "factor": 32, "original_max_position_embeddings": 512}, 1024),
    ],
)
def test_the_default_context_follows_the_rope_scaling(folder, scaling, longest):
    edit_config(folder, rope_scaling=scaling)
    assert load(folder, num_blocks=2000).limits.max_model_len == longest


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_model_len": 1025}, "model's 1024 positions"),
        ({"max_model_len": 41, "num_blocks": 10}, "holds 40 tokens"),
        ({"num_blocks": None, "kv_cache_bytes": 100}, "even one block"),
        ({"num_blocks": 10**15}, "not enough memory"),
        ({"dtype": "int8"}, "'int8' is not supported"),
        ({"device": "tpu"}, "'tpu' is not supported"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_impossible_settings_are_refused(folder, settings, words):
    with pytest.raises(StartupError, match=words):
        load(folder, **settings)


def test_weights_larger_than_memory_are_refused_before_loading(folder):
    edit_config(folder, vocab_size=10**13)
    with pytest.raises(StartupError, match="the weights take"):
        load(folder)


def test_parameters_are_counted_from_the_config(tmp_path):
    model = save_tiny_model(tmp_path, head_dim=12)
    matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.dim() == 2)
    assert sizing.count_parameters(read_config(tmp_path)) == matrices


def test_an_unused_cache_takes_no_memory(folder, monkeypatch):
    monkeypatch.setattr(sizing, "memory_limit_bytes", lambda: 4 * GIB)
    before = psutil.Process().memory_info().rss
    runner = load(folder, num_blocks=None, swap_space_bytes=GIB)
    generate(runner, [[1, 2, 3]], 2)
    assert GIB / 2 < runner.limits.num_blocks * BLOCK_BYTES < GIB
    assert psutil.Process().memory_info().rss - before < GIB / 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_checkpoint_does_not_stay_mapped(tmp_path):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    runner = load(tmp_path)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    del runner


def test_onednn_is_shown_few_shapes_whatever_the_batch_sizes(monkeypatch):
    if not linear.onednn_works(torch.float32):
        pytest.skip("this torch has no oneDNN")
    kernel = mock.Mock(wraps=torch.ops.mkldnn._linear_pointwise.default)
    monkeypatch.setattr(torch.ops.mkldnn._linear_pointwise, "default", kernel)
    weight, bias, rows = torch.randn(5, 8), torch.randn(5), torch.randn(600, 8)
    product = linear.make_linear(weight, bias)
    for count in range(1, 600):
        torch.testing.assert_close(product(rows[:count]), rows[:count] @ weight.T + bias)
    assert 1 < len({len(call.args[0]) for call in kernel.call_args_list}) < 32


@pytest.mark.parametrize(("free_gib", "expected_gib"), [(60, 72 - 16 - 3.5), (20, 20 - 3.5)])
def test_a_gpu_cache_takes_our_share_or_what_is_free_less_a_steps_peak(monkeypatch, free_gib, expected_gib):
    cuda = mock.Mock()
    cuda.memory_reserved.return_value = cuda.max_memory_reserved.return_value = 16 * GIB
    cuda.mem_get_info.return_value = (free_gib * GIB, 80 * GIB)

    def largest_step():
        cuda.max_memory_reserved.return_value = 19 * GIB

    monkeypatch.setattr(sizing, "torch", mock.Mock(cuda=cuda))
    assert sizing.gpu_cache_bytes(torch.device("cuda", 0), 0.9, largest_step) == expected_gib * GIB


@pytest.mark.parametrize(
    ("saved", "native", "expected"),
    [
        ("bfloat16", True, torch.bfloat16),
        ("bfloat16", False, torch.float32),
        ("float16", True, torch.float32),
        ("float32", True, torch.float32),
    ],
)
def test_a_cpu_uses_bfloat16_only_when_it_is_native_to_both(monkeypatch, saved, native, expected):
    monkeypatch.setattr(device, "_cpu_has_bfloat16", lambda: native)
    assert device.choose_dtype("auto", saved, torch.device("cpu")) == expected


def write_cgroup(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_threads_keep_within_the_cpu_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert host.usable_cpus(write_cgroup(tmp_path, files)) == expected


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_memory_keeps_within_the_containers_limit(tmp_path, name):
    assert host.memory_limit_bytes(write_cgroup(tmp_path, {name: 12345})) == 12345
    assert host.memory_limit_bytes(write_cgroup(tmp_path, {name: "max"})) == psutil.virtual_memory().total
