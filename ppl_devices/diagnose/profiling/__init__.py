"""`profile`: is a model faster on a device than on the CPU? Internal."""
