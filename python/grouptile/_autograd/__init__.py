"""Ties a layer's backward program into autograd."""
