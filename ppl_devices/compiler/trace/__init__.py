"""Recording a function of tensors as a graph, and rewriting that graph. Internal."""
