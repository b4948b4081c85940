"""The public functions: they check their arguments, name them, and hand them to a layer."""
