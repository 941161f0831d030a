"""What Pyro and torch objects need in order to move, and wrap. Internal."""
