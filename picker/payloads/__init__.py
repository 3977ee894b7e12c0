"""Reading request bodies and response streams."""
