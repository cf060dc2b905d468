"""`covey.attach`: the engine's exchanges inside the user's own training loop."""
