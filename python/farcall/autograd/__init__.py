"""Backward passes that follow calls across workers, and give the gradients that one process would."""

from farcall.autograd._carrying import carry
from farcall.autograd._context import backward, context, get_gradients, is_available

__all__ = ["backward", "carry", "context", "get_gradients", "is_available"]
