"""The result types. Internal."""
