"""Guards for precision, linear algebra, memory and index width. Internal."""
