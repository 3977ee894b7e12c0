"""Runners: the torch model, and a timing model that needs no torch."""
