"""A layer of DeepSeek-V3's shape with random weights, for the demo."""

from __future__ import annotations

import numpy as np

from .. import runtime
from ..runtime import DTYPES, ExecContext
from .config import Config
from .geometry import Geometry
from .layer import MLALayer


def random_layer(heads: int, dtype: str, device: str) -> MLALayer:
    """The same weights in every dtype, but for their rounding. The hidden size follows the heads, to 7,168."""
    random, tensors = np.random.default_rng(0), {}
    with ExecContext.on(runtime.parse_device(device)) as ctx:
        for name, shape in Geometry(min(128 * heads, 7168), heads, 1536, 512, 128, 64, 128).shapes(False).items():
            values = random.random(shape, np.float32)
            values += 0.5 if len(shape) == 1 else -0.5
            if len(shape) == 2:  # outputs of unit size, but queries that make the softmax far from uniform
                values *= (12 / shape[1]) ** 0.5 * (2 if name.startswith("q_b") else 1)
            tensors[name] = ctx.adopt(values.astype(DTYPES[dtype], copy=False))
        return MLALayer(Config({"model_type": "deepseek_v3", "num_attention_heads": heads}), tensors)
