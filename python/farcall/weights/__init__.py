"""Loads a shared state dict into a module or a dict, in place."""

from farcall.weights._load import load

__all__ = ["load"]
