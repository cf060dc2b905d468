"""The fast path: many clients in one pass, on the user's unchanged model.

`trace` records the torch calls of one client's forward pass, and `program` replays them with a
client axis in front. `stack` holds a group's weights and takes its steps, and `probe` checks the
whole against the sequential executor.
"""
