"""The run folder: metrics, checkpoints and weights, and what is shown while a run goes."""
