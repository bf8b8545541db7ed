"""The attention runtime for Multi-head Latent Attention models: CUDA kernels through CuPy, and NumPy without a GPU."""

from .kvcache.allocator import OutOfPages
from .kvcache.cache import PagedCache
from .kvcache.manager import BlockManager
from .kvcache.saved import SequenceState
from .kvcache.steps import Step
from .models.layer import MLALayer
from .ops import norm_rope as _norm_rope  # noqa: F401  # so that its kernels are modules after the import too
from .ops.adjust_logits import adjust_logits
from .ops.attention import attention
from .ops.decode import decode
from .ops.logprobs import Logprobs, logprobs
from .ops.merge import merge_states
from .ops.plans import ChunkPlan, TilePlan, plan_chunks, plan_tiles
from .ops.prefill import prefill
from .ops.prolog import PrologWeights, Queries, prolog, quantise_channels
from .ops.sampling import Accepted, accept, sample, softmax
from .ops.sparse import select_slots, select_top_k, sparse_decode
from .runtime.switches import options

__version__ = "0.1.0.dev0"
__all__ = [
    "Accepted",
    "BlockManager",
    "ChunkPlan",
    "Logprobs",
    "MLALayer",
    "OutOfPages",
    "PagedCache",
    "PrologWeights",
    "Queries",
    "SequenceState",
    "Step",
    "TilePlan",
    "accept",
    "adjust_logits",
    "attention",
    "decode",
    "logprobs",
    "merge_states",
    "options",
    "plan_chunks",
    "plan_tiles",
    "prefill",
    "prolog",
    "quantise_channels",
    "sample",
    "select_slots",
    "select_top_k",
    "softmax",
    "sparse_decode",
]
