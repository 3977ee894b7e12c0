"""A tokenizer that needs no files: every four bytes of UTF-8 are a token, and are its id."""

from array import array

import msgspec
import numpy as np

from backend.engine.request import TOKEN_TYPECODE, TokenIds
from backend.model.simulated import BYTES_PER_TOKEN
from backend.server.tokenizer import Conversation

_END_OF_MESSAGE = "</s>"


def _whole_tokens(text: str) -> str:
    return text + "\0" * (-len(text.encode()) % BYTES_PER_TOKEN)


def _header(role: str) -> str:
    return _whole_tokens(role[:BYTES_PER_TOKEN])


class SimulatedTokenizer:
    eos_ids: frozenset[int] = frozenset()
    special_ids: frozenset[int] = frozenset()
    max_token_bytes = BYTES_PER_TOKEN

    def token_bytes(self, token_id: int) -> bytes:
        return token_id.to_bytes(8, "little").rstrip(b"\0")

    def encode(self, text: str, *, add_special_tokens: bool) -> TokenIds:
        data = text.encode()
        ids = np.frombuffer(data + bytes(-len(data) % BYTES_PER_TOKEN), dtype="<u4")
        return array(TOKEN_TYPECODE, ids.astype(np.int64).tobytes())

    def render(self, conversation: Conversation) -> str:
        """Each message starts on a token boundary, so a reply sent back has the ids it was made of."""
        pieces = (
            [_whole_tokens(msgspec.json.encode(conversation.tools).decode())] if conversation.tools else []
        )
        for message in conversation.messages:
            calls = msgspec.json.encode(message["tool_calls"]).decode() if "tool_calls" in message else ""
            pieces += [_header(message["role"]), _whole_tokens(message["content"] + calls), _END_OF_MESSAGE]
        if conversation.continue_final_message:
            pieces.pop()
        elif conversation.add_generation_prompt:
            pieces.append(_header("assistant"))
        return "".join(pieces)
