"""What simulate and bench send: traces, generated traffic and their prompts."""
