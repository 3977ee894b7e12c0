"""The batched model server. Never imports picker or workbench."""
