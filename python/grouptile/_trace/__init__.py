"""Turns PyTorch code into an epilogue.

`recording` runs the code on proxies and lists its calls, which is cheap enough to do at every call of a layer. For a
new list, `replay` makes the calls again on meta tensors, PyTorch breaks them into operators, `rules` gives a formula
for each, and `graph` and `text` make an epilogue of those.
"""
