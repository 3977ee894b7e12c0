"""Which endpoints exist and how they are."""
