"""`compare`: is a difference between devices rounding, or a fault? Internal."""
