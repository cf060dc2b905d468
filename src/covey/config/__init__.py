"""The typed config. Nothing here imports torch."""
