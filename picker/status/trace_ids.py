"""Turns the prefix index's blocks into a Mooncake trace's: one keyed hash for every 512 tokens."""

import os
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_TOKENS = 512
MAX_REMEMBERED_CUTS = 100_000
_ID_BYTES = 6  # a JSON reader that keeps numbers as doubles loses nothing


class TraceIds:
    def __init__(self) -> None:
        self._key = os.urandom(32)  # never stored, so nobody can test a guessed prompt against the trace
        # Token offsets are estimates that drift, so a prefix is cut where it was cut the first time.
        self._cuts: OrderedDict[int, int] = OrderedDict()  # from a block's hash to its place in the trace

    def of(self, hashes: Sequence[int], token_offsets: Sequence[int], scale: float) -> list[int]:
        """`scale` is real tokens for each estimated one."""
        known = {self._cuts[block]: block for block in reversed(hashes) if block in self._cuts}
        ids = []
        for place, start in enumerate(range(0, round(token_offsets[-1] * scale), BLOCK_TOKENS)):
            end = bisect_left(token_offsets, (start + BLOCK_TOKENS) / scale)
            block = known.get(place, hashes[min(end, len(hashes)) - 1])
            if end <= len(hashes):  # a prompt's short last block is no cut
                self._cuts.setdefault(block, place)
                self._cuts.move_to_end(block)
            digest = blake2b(b"%d %d" % (place, block), digest_size=_ID_BYTES, key=self._key).digest()
            ids.append(int.from_bytes(digest))
        while len(self._cuts) > MAX_REMEMBERED_CUTS:
            self._cuts.popitem(last=False)
        return ids
