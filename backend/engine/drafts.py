"""Guesses a sequence's next tokens by finding its last few earlier in itself."""

from dataclasses import dataclass

from backend.engine.request import TokenIds


@dataclass(frozen=True, slots=True)
class NgramLookup:
    num_tokens: int  # guessed at a time
    shortest: int = 3
    longest: int = 4
    window: int = 32_768  # how far back to look, in tokens

    def guess(self, token_ids: TokenIds, end: int, most: int) -> TokenIds:
        """What followed the latest earlier occurrence of the longest n-gram that ends at `end`."""
        first, width = max(0, end - self.window), token_ids.itemsize
        text = token_ids[first:end].tobytes()
        for size in range(min(self.longest, end - first - 1), self.shortest - 1, -1):
            ending, limit = text[-size * width :], len(text) - width
            while (at := text.rfind(ending, 0, limit)) >= 0:
                if at % width == 0:
                    follows = first + at // width + size
                    return token_ids[follows : min(end, follows + min(most, self.num_tokens))]
                limit = at + len(ending) - 1  # it matched across token boundaries
        return token_ids[:0]
