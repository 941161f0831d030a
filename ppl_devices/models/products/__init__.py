"""Products with a fixed sparse matrix, for both kinds of model. Internal."""
