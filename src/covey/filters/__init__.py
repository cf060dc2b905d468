"""What happens to an update between a client and the mix."""
