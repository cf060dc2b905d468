"""Reads data from its sources, and divides it among the clients."""
