"""How many of a format's own tests pass."""
