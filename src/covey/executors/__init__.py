"""The two ways to take the clients' local steps, and the choice between them."""
