"""Modules that live on other workers, and models that have such layers."""

from farcall.nn._remote_module import RemoteModule
from farcall.nn._state import load_state_dict, state_dict

__all__ = ["RemoteModule", "load_state_dict", "state_dict"]

# Pickles name a class by this.
RemoteModule.__module__ = __name__
