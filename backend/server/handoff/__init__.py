"""Passes a prompt's KV blocks and first token from a prefill pod to a decode pod."""
