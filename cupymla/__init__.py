"""The attention runtime for Multi-head Latent Attention models: CUDA kernels through CuPy, and NumPy without a GPU."""

from .blocks import BlockManager, OutOfPages, Step
from .cache import PagedCache
from .ops.decode import decode
from .settings import options

__version__ = "0.1.0.dev0"
__all__ = ["BlockManager", "OutOfPages", "PagedCache", "Step", "decode", "options"]
