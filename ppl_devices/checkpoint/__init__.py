"""The checkpoint format, and objects to and from it. Internal."""
