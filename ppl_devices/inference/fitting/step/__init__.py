"""A whole step of SVI as one graph: noise, gradient and optimiser update."""
