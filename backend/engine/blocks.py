"""The device's KV blocks: who holds them, and which contents are worth keeping."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """Every block is in exactly one state: held (by one or more), idle with cached contents, or empty."""

    def __init__(self, num_blocks: int, on_eviction: Callable[[bytes], None] | None = None) -> None:
        self._on_eviction = on_eviction
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of_hash.get(block_hash)

    def count_idle(self, block_ids: Iterable[int]) -> int:
        return sum(map(self._idle.__contains__, block_ids))

    def is_shared(self, block_id: int) -> bool:
        return self._holders[block_id] > 1

    def allocate(self) -> int:
        """Takes a free block, evicting cached contents only when no block is empty."""
        if self._empty:
            block_id = self._empty.pop()
        else:
            block_id, _ = self._idle.popitem(last=False)
            block_hash = self._hash_of_block.pop(block_id)
            del self._block_of_hash[block_hash]
            if self._on_eviction:
                self._on_eviction(block_hash)
        self._holders[block_id] = 1
        return block_id

    def hold(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            if self._holders[block_id] == 0:
                del self._idle[block_id]
            self._holders[block_id] += 1

    def release(self, block_ids: list[int]) -> None:
        # Tails go idle first and so are evicted first: a tail is useless without its head.
        for block_id in reversed(block_ids):
            self._holders[block_id] -= 1
            if self._holders[block_id] > 0:
                continue
            if block_id in self._hash_of_block:
                self._idle[block_id] = None
            else:
                self._empty.append(block_id)

    def publish(self, block_id: int, block_hash: bytes) -> bool:
        """Makes a held block, full and computed, findable by its contents. Returns whether they are new."""
        twin = self._block_of_hash.get(block_hash)
        if twin is not None:
            if twin not in self._idle:
                return False
            # The idle twin would be evicted sooner, and cut the chain to the blocks after this one.
            del self._idle[twin], self._hash_of_block[twin]
            self._empty.append(twin)
        self._block_of_hash[block_hash] = block_id
        self._hash_of_block[block_id] = block_hash
        return twin is None
