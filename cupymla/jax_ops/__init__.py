"""`decode` and `attention` inside `jax.jit`, on XLA's own buffers and stream, and a cache of JAX arrays for them."""

from .attention import attention, decode
from .cache import PagedCache

__all__ = ["PagedCache", "attention", "decode"]
