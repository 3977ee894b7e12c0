"""The OpenAI routes, metrics, KV events and the prefill hand-off."""
