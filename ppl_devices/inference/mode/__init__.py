"""`find_map`: the mode of a model, and its standard errors. Internal."""
