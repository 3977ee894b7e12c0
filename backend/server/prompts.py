"""From the prompt or messages of a body to token ids. May take long: call it off the event loop."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from backend.engine.request import TOKEN_TYPECODE, TokenIds
from backend.server.errors import ApiError
from backend.server.loading import LoadedModel
from backend.server.schema import ChatBody, CompletionBody, ContentPart, Message, TokenizeBody
from backend.server.tokenizer import Conversation

MAX_PROMPTS = 1024


def completion_prompts(body: CompletionBody, model: LoadedModel) -> Iterator[TokenIds]:
    """One at a time, so that nothing is tokenised after a prompt that is refused."""
    prompt = body.prompt
    is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts: list[Any] = [prompt] if is_single else list(prompt)
    if len(prompts) > MAX_PROMPTS:
        raise ApiError(400, f"A request may hold at most {MAX_PROMPTS} prompts.", "prompt")
    for each in prompts:
        yield (
            _encode(each, model, body.add_special_tokens is not False)
            if isinstance(each, str)
            else _pack(each)
        )


def chat_prompt(body: ChatBody, model: LoadedModel) -> TokenIds:
    return _encode_messages(body.messages, body, model)


def tokenize(body: TokenizeBody, model: LoadedModel) -> TokenIds:
    if body.messages is not None:
        return _encode_messages(body.messages, body, model)
    if body.prompt is None:
        raise ApiError(400, "Give either prompt or messages.", "prompt")
    return _encode(body.prompt, model, body.add_special_tokens is not False)


def _pack(token_ids: Any) -> TokenIds:
    try:
        if isinstance(token_ids, list):
            return array(TOKEN_TYPECODE, token_ids)
    except OverflowError:
        raise ApiError(400, "A token id is out of vocabulary.", "prompt") from None
    except TypeError:
        pass
    raise ApiError(400, "The prompt mixes token ids with strings or lists.", "prompt")


def _encode(text: str, model: LoadedModel, add_special_tokens: bool) -> TokenIds:
    # Tokenising megabytes takes seconds and gigabytes, so text that cannot fit is refused unread.
    max_tokens = model.limits.max_model_len
    if len(text) > max_tokens * model.tokenizer.max_token_bytes:
        raise ApiError(
            400,
            f"This model's maximum context length is {max_tokens} tokens, "
            f"which cannot hold a prompt of {len(text)} characters.",
            "prompt",
        )
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _encode_messages(messages: list[Message], body: ChatBody | TokenizeBody, model: LoadedModel) -> TokenIds:
    add_generation_prompt = body.add_generation_prompt is not False
    if add_generation_prompt and body.continue_final_message:
        raise ApiError(
            400, "continue_final_message needs add_generation_prompt=false.", "add_generation_prompt"
        )
    conversation = Conversation(
        [_template_message(message) for message in messages],
        body.tools or None,
        add_generation_prompt,
        bool(body.continue_final_message),
        body.chat_template_kwargs or {},
    )
    # No special tokens by default, because the template writes them.
    return _encode(model.tokenizer.render(conversation), model, bool(body.add_special_tokens))


def _template_message(message: Message) -> dict[str, Any]:
    content = message.content or ""
    fields = {
        "role": message.role,
        "content": content if isinstance(content, str) else "\n".join(map(_part_text, content)),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_template_call(call) for call in message.tool_calls or ()] or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _part_text(part: ContentPart | str) -> str:
    if isinstance(part, str):
        return part
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise ApiError(
            400, f"This server takes only text, and a {part.type[:40]!r} part has none.", "messages"
        )
    return text


def _template_call(call: dict[str, Any]) -> dict[str, Any]:
    """Clients send a call's arguments as JSON text; templates expect them parsed."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        function = call["function"]
        return {**call, "function": {**function, "arguments": msgspec.json.decode(function["arguments"])}}
    return call
