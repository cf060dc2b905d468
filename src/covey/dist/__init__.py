"""Processes and what passes between them. Only this package imports `torch.distributed`."""
