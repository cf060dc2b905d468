"""What the user wrote, typed and checked. Nothing here imports torch."""
