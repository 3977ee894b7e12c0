"""Requests, KV blocks, the scheduler and the output processor. No tensors."""
