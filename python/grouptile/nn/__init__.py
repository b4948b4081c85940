"""Modules that own their weights."""

from ._experts import Experts

__all__ = ["Experts"]
