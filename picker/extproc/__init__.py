"""Envoy's protocol: one request's state machine, and the transports that feed it."""
