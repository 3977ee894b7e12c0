"""Puts the picker and the backend together: the command line and what it runs."""
