"""The meta device holds no data, so a step on it takes the GPU's branches and cannot look at a value."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from backend.engine.step import BlockMove, Chunk, Draw, SamplingParams
from backend.model import runner as runner_module
from backend.model.config import read_config
from backend.model.kv_tensors import KVTensors
from backend.model.transformer import Transformer
from backend.model.weights import Weights
from tests.backend.model.support import GREEDY, VOCAB_SIZE, random_tokens, step

DEVICE = torch.device("meta")
aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Notes each transfer that would make the host wait for a GPU. Other looks at data raise anyway."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._to_copy.default:
            source, target = args[0].device, kwargs.get("device", args[0].device)
            self._note(source, target, kwargs.get("non_blocking", False))
            if source == DEVICE and target != DEVICE:
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
        elif operator is aten.copy_.default:
            self._note(args[1].device, args[0].device, len(args) > 2 and args[2])
            return args[0]
        elif (
            len({t.device for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t) and t.dim()})
            > 1
        ):
            self.seen.append(f"{operator} across devices")
        elif operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # in inference mode these arrive whole, and may hide a transfer
                return operator.decompose(*args, **kwargs)
        return operator(*args, **kwargs)

    def _note(self, source, target, non_blocking):
        if source != target and not non_blocking:
            self.seen.append("read" if source == DEVICE else "write")


class Literals(torch.overrides.TorchFunctionMode):
    """`torch.tensor(..., device=...)` is a blocking write, but on the meta device it dispatches nothing."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            assert result.device != DEVICE, "a blocking write"
        return result


def waits_during(action):
    with Literals(), Waits() as waits:
        action()
    return waits.seen


@pytest.fixture
def runner(mixed_windows, monkeypatch):
    monkeypatch.setattr(runner_module, "GPU_LOGITS", 2 * VOCAB_SIZE)
    config = read_config(mixed_windows[0])
    model = Transformer(config, Weights(mixed_windows[0], DEVICE, torch.bfloat16))
    cache = KVTensors(config, DEVICE, torch.bfloat16, block_size=4, num_blocks=32, num_host_blocks=2)
    return runner_module.TorchRunner(model, cache, max_model_len=128)


def test_a_step_that_uses_everything_waits_only_to_read_its_tokens(runner):
    tokens = random_tokens(40)
    options = [
        SamplingParams(temperature=0, logprobs=2),
        SamplingParams(min_p=0.1, repetition_penalty=1.2),
        SamplingParams(top_k=5, top_p=0.9, frequency_penalty=1, presence_penalty=1),
    ]
    chunks = [
        Chunk(tokens, end - 1, end, range(10), [Draw(p, 1, 2)])
        for end, p in zip([5, 40, 17], options, strict=True)
    ]
    chunks += [Chunk(tokens, 0, 6, range(10), [GREEDY]), Chunk(tokens, 6, 30, range(10), [])]
    moves = {"swap_out": [BlockMove(20, 0)], "swap_in": [BlockMove(1, 21)], "copies": [BlockMove(22, 23)]}
    assert waits_during(lambda: step(runner, *chunks, **moves)) == ["read"]


def test_a_step_that_draws_nothing_never_waits(runner):
    assert waits_during(lambda: step(runner, Chunk(random_tokens(8), 0, 8, [0, 1], []))) == []


@pytest.mark.parametrize(
    "mistake",
    [
        lambda values: values.cpu(),
        lambda values: values.sum().item(),
        lambda values: values[values > 0],
        lambda values: values[torch.arange(2)],
        lambda values: torch.ones(2).to(DEVICE),
        lambda values: torch.tensor([1, 2], device=DEVICE),
        lambda values: values.copy_(torch.ones(4)),
    ],
)
def test_the_usual_mistakes_would_be_noticed(mistake):
    with torch.inference_mode():
        try:
            noticed = waits_during(lambda: mistake(torch.empty(4, device=DEVICE)))
        except (AssertionError, RuntimeError):
            noticed = True
    assert noticed
