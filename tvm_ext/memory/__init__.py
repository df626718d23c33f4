"""Planning where each tensor lives, on plain data."""
