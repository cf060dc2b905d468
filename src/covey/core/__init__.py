"""The types that the engine and its parts have in common."""
