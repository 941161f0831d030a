"""Recording a function of tensors as a graph; replaying, batching and compiling it. Internal."""
