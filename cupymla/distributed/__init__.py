"""Several processes on `torch.distributed`: a layer sharded by heads, and sequences whose pages are spread over ranks.

Every rank of a group makes the same calls with the same arguments.
"""

from .heads import ShardedLayer
from .pages import SpreadCache, SpreadManager
from .states import decode, merge_ranks

__all__ = ["ShardedLayer", "SpreadCache", "SpreadManager", "decode", "merge_ranks"]
