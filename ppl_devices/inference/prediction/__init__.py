"""`predict`: a model run forward over the draws of a posterior. Internal."""
