"""The compile-time parameters that the cases take: few enough to compile within seconds, the slowest first."""

from collections.abc import Callable
from typing import NamedTuple

from . import attending, choosing, gemms, norms, pooling, rows

BF16, F16, F32 = "bfloat16", "float16", "float32"


class Profile(NamedTuple):
    case: Callable
    widths: tuple = ()
    """As the case unpacks them. A cache takes the first two as its latent and rope."""
    dtype: str = BF16
    format: str = BF16
    portable: bool = False
    alignment: int = 16
    """Of caches and outputs."""
    int8: tuple = ()

    def __str__(self):
        usual = self._field_defaults
        own = [f"{name}={value}" for name, value in self._asdict().items() if usual.get(name, value) != value]
        return " ".join([self.case.__name__, *own])


PROFILES = [
    Profile(attending.prefill, (512, 64, 128, 128)),
    Profile(attending.prefill, (512, 64, 128, 128), portable=True),
    Profile(attending.prefill, (256, 32, 64, 64), F16, "fp8"),
    Profile(attending.prefill, (80, 16, 48, 32), BF16, "int8_grouped", alignment=4),
    Profile(attending.prefill, (512, 64, 128, 128), F32, F32),
    *[Profile(attending.decode, (512, 64))] * 3,
    Profile(attending.decode, (256, 32), F16, F16),
    Profile(attending.decode, (512, 0)),
    Profile(attending.decode, (512, 64), BF16, "fp8"),
    Profile(attending.decode, (512, 64), BF16, "fp8_grouped"),
    Profile(attending.decode, (512, 64), F16, "int8_grouped"),
    *[Profile(attending.decode, (512, 64), portable=True)] * 2,
    Profile(attending.decode, (512, 64), BF16, "fp8_grouped", portable=True),
    Profile(attending.decode, (256, 32), F16, "fp8", portable=True),
    Profile(attending.decode, (80, 16), alignment=2),
    Profile(attending.decode, (512, 0), BF16, "fp8_v4"),
    Profile(attending.decode, (512, 128), F16, F32),
    Profile(attending.decode, (512, 64), F32, F32),
    Profile(gemms.fp8_weights),
    Profile(gemms.fp8_weights, dtype=F16),
    Profile(gemms.fp8_weights, portable=True),
    Profile(gemms.fp8_weights, dtype=F32),
    Profile(rows.prolog, (512, 64, 128, 320, 208)),
    Profile(rows.prolog, (512, 64, 128, 320, 208), BF16, "int8_grouped", int8=("dq", "uq", "dkv")),
    Profile(rows.prolog, (256, 32, 64, 144, 0), F16, "fp8", int8=("uq",)),
    Profile(rows.prolog, (512, 64, 128, 320, 208), portable=True),
    Profile(rows.prolog, (512, 0, 128, 320, 208), BF16, "fp8_v4"),
    Profile(rows.prolog, (37, 6, 5, 51, 23), F32, F32, alignment=4),
    Profile(choosing.accept, dtype=F32),
    Profile(choosing.accept),
    Profile(choosing.accept, dtype=F32, portable=True),
    Profile(choosing.sampling, dtype=F32),
    Profile(choosing.sampling),
    Profile(choosing.sampling, dtype=F16, portable=True),
    Profile(attending.attention, (192, 128)),
    Profile(attending.attention, (256, 256), F16),
    Profile(attending.attention, (192, 128), portable=True),
    Profile(attending.attention, (256, 256), portable=True),
    Profile(attending.attention, (128, 128), F16, portable=True),
    Profile(attending.attention, (96, 48), F16, alignment=2),
    Profile(attending.attention, (192, 128), F32),
    Profile(attending.sparse_decode, (512, 64)),
    Profile(attending.sparse_decode, (512, 64), BF16, "fp8_grouped"),
    Profile(attending.sparse_decode, (256, 32), F16, "fp8"),
    Profile(attending.sparse_decode, (512, 64), portable=True),
    Profile(attending.sparse_decode, (80, 16), F32, "int8_grouped", alignment=4),
    Profile(attending.sparse_decode, (512, 0), BF16, "fp8_v4"),
    Profile(attending.select_slots, (128, 0, 64)),
    Profile(attending.select_slots, (128, 0, 64), BF16, "fp8_index"),
    Profile(attending.select_slots, (128, 0, 32), F16, "fp8_grouped", portable=True),
    Profile(attending.select_slots, (40, 0, 5), F32, F32, alignment=4),
    Profile(choosing.adjust_logits, dtype=F32),
    Profile(choosing.adjust_logits, portable=True, alignment=4),
    Profile(choosing.logprobs, dtype=F32),
    Profile(choosing.logprobs, dtype=F16, portable=True),
    Profile(choosing.select_top_k, dtype=F32),
    Profile(choosing.select_top_k, portable=True),
    Profile(attending.merge_states, (128,)),
    Profile(attending.merge_states, (7,), F16, alignment=2),
    Profile(pooling.window_rows, (512, 0, 1024)),
    Profile(pooling.window_rows, (512, 0, 136), F16, "fp8_v4"),
    Profile(pooling.compress, (512, 0, 4), BF16, "fp8_v4"),
    Profile(pooling.compress, (512, 0, 128)),
    Profile(pooling.compress, (512, 0, 128), F32, F32, portable=True),
    Profile(pooling.compress, (128, 0, 4), F16, "fp8_index"),
    Profile(pooling.key_pools, (128, 128)),
    Profile(pooling.key_pools, (200, 200), F32, F32),
    Profile(norms.engine_rows, (512, 64, 128)),
    Profile(norms.engine_rows, (256, 32, 64), F16, "fp8", portable=True),
    Profile(norms.engine_rows, (512, 64, 192), BF16, "fp8_grouped"),
    Profile(norms.engine_index_keys, (128, 0, 64), BF16, "fp8_index"),
    Profile(norms.index_keys, (128, 0, 64)),
    Profile(norms.index_keys, (128, 0, 32), F16, "fp8_index"),
    Profile(norms.rotate_heads, (512, 64)),
    Profile(norms.rotate_heads, (128, 64), F32),
    Profile(norms.angles, (64,)),
    Profile(norms.angles, (6,), F32),
    Profile(norms.row_steps),
    Profile(norms.row_steps, dtype=F32, alignment=4),
    Profile(gemms.head_gemm, (512, 128)),
    Profile(gemms.head_gemm, (128, 512), F16),
    Profile(rows.cache, (512, 64)),
    Profile(rows.cache, (23, 5), F32, F16, alignment=2),
    Profile(rows.cache, (256, 0), F16, F32, portable=True),
    Profile(rows.cache, (512, 64), F16, "fp8"),
    Profile(rows.cache, (261, 7), F32, "int8_grouped", alignment=4),
    Profile(rows.cache, (512, 64), BF16, "fp8_grouped"),
    Profile(rows.cache, (512, 0), BF16, "fp8_v4"),
    Profile(rows.cache, (512, 0), F32, "fp8_v4", portable=True, alignment=1),
    Profile(rows.cache, (128, 0), F16, "fp8_index"),
    Profile(rows.quantise_channels, (100,), F16),
    Profile(rows.plans),
]
