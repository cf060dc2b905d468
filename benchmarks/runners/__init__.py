"""One FedAvg run in each tool. Each prints a line of JSON, and only one imports covey."""
