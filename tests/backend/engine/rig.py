"""An engine on a toy model that keeps its state in paged blocks, so a wrong block table shows."""

from array import array
from random import Random

from backend.engine.engine import Engine
from backend.engine.limits import EngineLimits
from backend.engine.request import TOKEN_TYPECODE, Request, StopRules
from backend.engine.step import RunnerLimits, SampledToken

VOCAB_SIZE = 50
EOS = VOCAB_SIZE - 1  # the toy model never draws it


def fold(tokens):
    """Like real KV, each position's state depends on every token before it."""
    states, state = [], 0
    for token in tokens:
        state = hash((state, token))
        states.append(state)
    return states


def draw_token(states, seed):
    return hash((*states, seed)) % EOS


def expected_tokens(request, sample_index=0):
    """What the toy model gives with no cache and no company."""
    tokens = list(request.prompt)
    for _ in range(request.stop.max_tokens):
        tokens.append(draw_token(fold(tokens), request.seed + sample_index))
    return tokens[len(request.prompt) :]


class PagedRunner:
    def __init__(self, block_size=4, num_blocks=64, num_host_blocks=0):
        self.limits = RunnerLimits(block_size, num_blocks, num_host_blocks, 10_000, VOCAB_SIZE)
        self._device = [[-1] * block_size for _ in range(num_blocks)]
        self._host = [None] * num_host_blocks

    def execute(self, plan):
        for moves, sources, targets in (
            (plan.swap_out, self._device, self._host),
            (plan.swap_in, self._host, self._device),
            (plan.copies, self._device, self._device),
        ):
            for source, target in moves:
                targets[target] = sources[source][:]
        for chunk in plan.chunks:
            for position in range(chunk.start, chunk.end):
                before = self._read(chunk, position - 1) if position else 0
                block, offset = divmod(position, self.limits.block_size)
                self._device[chunk.block_ids[block]][offset] = hash((before, chunk.token_ids[position]))
        return [
            SampledToken(draw_token([self._read(chunk, p) for p in range(chunk.end)], draw.seed))
            for chunk in plan.chunks
            for draw in chunk.draws
        ]

    def _read(self, chunk, position):
        block, offset = divmod(position, self.limits.block_size)
        return self._device[chunk.block_ids[block]][offset]


class ScriptedRunner:
    """Generates the given tokens."""

    def __init__(self, script):
        self.limits = RunnerLimits(4, 256, 0, 10_000, 2**32)
        self._script = script

    def execute(self, plan):
        return [
            SampledToken(self._script[chunk.end - draw.num_prompt_tokens])
            for chunk in plan.chunks
            for draw in chunk.draws
        ]


class Pieces:
    """A vocabulary in which token i is pieces[i]."""

    eos_ids = special_ids = frozenset({EOS})

    def __init__(self, pieces=()):
        self._pieces = {**dict(enumerate(pieces)), EOS: b"<eos>"}

    def token_bytes(self, token_id):
        return self._pieces.get(token_id, b"?")


class Rig:
    def __init__(self, runner, vocabulary=None, *, sizes=None, budget=64, seats=16, **options):
        self.runner = runner
        self.sizes = sizes or runner.limits
        self.now = 0.0
        self.engine = Engine(
            EngineLimits(self.sizes, seats, budget),
            vocabulary or Pieces(),
            clock=lambda: self.now,
            random=Random(0),
            **options,
        )
        self.outputs = {}
        self.plans = []
        self.stats = []

    def add(self, prompt, max_tokens, *, stop=None, seed=1, **options):
        rules = StopRules(max_tokens, **(stop or {}))
        request = Request(array(TOKEN_TYPECODE, prompt), rules, self.now, seed=seed, **options)
        self.engine.add(request, self.outputs.setdefault(request, []).append)
        return request

    def step(self, meanwhile=lambda: None):
        batch = self.engine.schedule()
        sampled = self.runner.execute(batch.plan)
        self.now += 1
        meanwhile()
        self.engine.complete(batch, sampled)
        self.plans.append(batch.plan)
        self.stats.append(self.engine.take_stats())

    def run(self):
        for _ in range(5000):
            if not self.engine.has_work:
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def tokens(self, request, sample_index=0):
        own = [output for output in self.outputs[request] if output.sample_index == sample_index]
        return [output.token_id for output in own if output.token_id is not None]

    def text(self, request):
        return "".join(output.text for output in self.outputs[request])

    def total(self, statistic):
        return sum(getattr(stats, statistic) for stats in self.stats)

    @property
    def num_held_blocks(self):
        return self.sizes.num_blocks - self.engine.cache.num_free_blocks

    def assert_empty(self):
        assert self.engine.load == (0, 0, 0.0)
        assert len(self.engine.cache._free_host_blocks) == self.sizes.num_host_blocks
