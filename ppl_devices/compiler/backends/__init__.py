"""The ways to run a graph: C++, CUDA, Inductor, or a replay from Python. Internal."""
