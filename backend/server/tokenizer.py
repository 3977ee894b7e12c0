"""What the server needs from a tokenizer."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from backend.engine.request import TokenIds
from backend.engine.text import Vocabulary


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[dict[str, Any]]  # each has a role, and content that is a string
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)


class Tokenizer(Vocabulary, Protocol):
    """Its methods raise ApiError for input that they cannot take."""

    @property
    def max_token_bytes(self) -> int:
        """The length of the longest token, which bounds the text that could fit a context."""
        ...

    def render(self, conversation: Conversation) -> str: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> TokenIds: ...
