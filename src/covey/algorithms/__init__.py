"""What a client adds to its gradient and sends, and what is made of the mix."""
