"""Failures that the operator, rather than the code, has to put right."""


class StartupError(Exception):
    """The server cannot start. The message is one line that names the cause."""
