"""Compiling a graph for the CPU, as plain C++ that the system's compiler builds in a second."""
