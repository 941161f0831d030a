"""PyTensor graphs as torch programs, with no compiler. Internal."""
