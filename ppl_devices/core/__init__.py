"""Placement, the object walk and errors. Internal."""
