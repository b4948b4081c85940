"""What the rest of the package knows of PyTorch's tensors and internals."""
