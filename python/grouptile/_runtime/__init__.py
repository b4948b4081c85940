"""Runs a layer's programs on tensors, directly or through PyTorch's dispatcher."""
