"""The operations as torch custom operators, which `torch.compile(fullgraph=True)` takes.

Names and arguments are those of `cupymla`. Data are tensors, and caches, weights and layers are this module's.
"""

from .attention import attention, decode, merge_states, prefill, select_slots, select_top_k, sparse_decode
from .cache import PagedCache
from .layer import MLALayer, PrologWeights, prolog
from .sampling import accept, adjust_logits, logprobs, sample, softmax

__all__ = [
    "MLALayer",
    "PagedCache",
    "PrologWeights",
    "accept",
    "adjust_logits",
    "attention",
    "decode",
    "logprobs",
    "merge_states",
    "prefill",
    "prolog",
    "sample",
    "select_slots",
    "select_top_k",
    "softmax",
    "sparse_decode",
]
