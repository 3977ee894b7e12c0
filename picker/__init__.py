"""The endpoint picker. Never imports torch, backend or workbench."""
