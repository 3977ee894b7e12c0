"""The OpenAI routes and metrics."""
