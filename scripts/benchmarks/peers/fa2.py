"""FlashAttention-2, as torch ships it: vLLM's has no machine code for Hopper.

It takes values only as wide as the keys. Padding them is not timed.
"""

from __future__ import annotations

import torch

from ..decode import SCALE
from ..prefill import Call, PortableAttention
from .base import Calls


def _attention(work: PortableAttention) -> Call:
    longest, values = max(work.lengths), torch.nn.functional.pad(work.v, (0, work.k.shape[-1] - work.v.shape[-1]))
    arguments = work.q, work.k, values, work.totals, work.totals, longest, longest, 0.0, True, False
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, scale=SCALE)[0][..., : work.v.shape[-1]]


CALLS: Calls = {PortableAttention: {"FA2": _attention}}
