"""The only place that knows NumPy, CuPy, torch, JAX, DLPack and streams.

`view` describes any library's array as an `Array`; a `ExecContext` is where one call runs.
"""

from . import copies  # noqa: F401 (it tells pickle how to treat an Array)
from .array import DTYPES, HOST, ITEM_BYTES, Array, dtype_name, parse_device, place_name
from .cached_launch import LaunchCache
from .context import ExecContext
from .leases import leased
from .libraries import view
from .metadata import Integers, bit_masks, integers, reals, whole_numbers

__all__ = [
    "DTYPES",
    "HOST",
    "ITEM_BYTES",
    "Array",
    "ExecContext",
    "Integers",
    "LaunchCache",
    "bit_masks",
    "dtype_name",
    "integers",
    "leased",
    "parse_device",
    "place_name",
    "reals",
    "view",
    "whole_numbers",
]
