"""A DeepSeek-V4 layer that is made of vLLM's kernels for Hopper, in vLLM's order and on its streams.

It needs vLLM installed. The compressor of rows is vLLM's Triton one, in place of that in CuTe DSL.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..fp8_weights import Fp8
from ..selection import Positions
from ..v4_layer import PAGE_TOKENS, Outcome, V4Layer
from ..v4_model import EPS, Model
from .base import Calls, serves
from .vllm import import_deep_gemm
from .vllm_v4_caches import LIST_ALIGNMENT, WINDOW_PAGE, Caches

_MODULES = {
    "envs": "envs",
    "streams": "utils.multi_stream_utils",
    "deep_gemm": "utils.deep_gemm",
    "fp8": "model_executor.layers.quantization.utils.fp8_utils",
    "norm": "models.common.ops.fused_qk_rmsnorm",
    "ops": "models.deepseek_v4.common.ops",
    "states": "models.deepseek_v4.common.ops.save_partial_states",
    "compress": "models.deepseek_v4.common.ops.fused_compress_quant_cache",
    "indexer": "v1.attention.backends.mla.indexer",
    "top_k": "model_executor.layers.indexer_topk",
    "flashmla": "v1.attention.ops.flashmla",
    "workspace": "v1.worker.workspace",
}
_ROW_LAYOUTS = {
    512: {"quant_block": 64, "token_stride": 576, "scale_dim": 8},
    128: {"quant_block": 128, "token_stride": 128, "scale_dim": 4},
}
"""By a row's width."""
Branch = Callable[[], Any]


@functools.cache
def _vllm() -> SimpleNamespace:
    """Its modules. DeepGEMM comes first, so that vLLM finds the instance that the other tables use."""
    import vllm

    import_deep_gemm(Path(vllm.__file__).parent / "third_party" / "deep_gemm" / "__init__.py")
    found = SimpleNamespace(**{name: importlib.import_module(f"vllm.{path}") for name, path in _MODULES.items()})
    found.workspace.init_workspace_manager(torch.device("cuda"))
    return found


@functools.cache
def _side_streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(3)]


def _together(streams: Sequence[Any], main: Branch, *others: Branch, main_first: bool = False) -> list[Any]:
    """All results. The others each take one of the streams, if there are any."""
    own = list(streams[: len(others)])
    start, *done = [torch.cuda.Event() for _ in range(len(own) + 1)] if own else [None]
    first, rest = _vllm().streams.execute_in_parallel(main, others, start, done, own, bool(own), main_first)
    return [first, *rest]


def _linear(x: torch.Tensor, weights: Fp8) -> torch.Tensor:
    tokens = _vllm().fp8.per_token_group_quant_fp8(x, 128, column_major_scales=True, tma_aligned_scales=True)
    out = x.new_empty(len(x), len(weights.values))
    _vllm().deep_gemm.fp8_gemm_nt(tokens, (weights.values, weights.scales), out)
    return out


class _Layer:
    def __init__(self, overlaps: bool, work: V4Layer, model: Model) -> None:
        serves(work.length - work.batch >= work.sizes.sliding_window if work.new == 1 else work.batch == 1)
        self.vllm, self.work, self.model, self.sizes = _vllm(), work, model, work.sizes
        self.caches, self.streams = Caches(work, model), _side_streams() if overlaps else []
        self.positions, self.visible = work.positions.flatten(), work.visible.flatten().int()
        self.owners = work.arange(work.batch).repeat_interleave(work.new).int()
        angles = model.angles(work.arange(work.length))
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self.chosen = self.owners.new_zeros(len(work.x), self.sizes.index_topk or LIST_ALIGNMENT)
        self.compressors = [self._compressor(index) for index in range(len(model.compressors))]
        if self.sizes.index_topk:
            self.select = self._select_paged() if work.new == 1 else self._select_gathered()
        self.attend = self._decode() if work.new == 1 else self._prefill()

    def _compressor(self, index: int) -> Callable[[torch.Tensor], None]:
        """Of the tokens' values and logits. At ratio 128 it has two stages, like that in CuTe DSL."""
        (_, bias, gamma), (states, paging) = self.model.compressors[index], self.caches.open_groups[index]
        ratio, tokens, module = self.work.ratio, len(self.positions), self.vllm.compress
        shared = {"state_cache": states, "positions": self.positions, "slot_mapping": paging.new}
        shared |= {"block_size": paging.page_size, "state_width": bias.shape[1], "compress_ratio": ratio}
        shared["pdl_kwargs"] = {"launch_pdl": False}
        store = module.compress_norm_rope_store_triton
        if ratio == 128:
            stages = {"num_decode_tokens": 0, "compress_scratch": states.new_empty(tokens, len(gamma))}
            store = functools.partial(module.compress_norm_rope_store_two_stage_triton, **stages)
        store = functools.partial(
            store, **shared, **_ROW_LAYOUTS[len(gamma)], num_actual=tokens, token_to_req_indices=self.owners,
            block_table=paging.table, cos_sin_cache=self.cos_sin, kv_cache=self.caches.compressed[index].memory,
            k_cache_metadata=SimpleNamespace(slot_mapping=self.caches.new_rows()), head_dim=len(gamma),
            rope_head_dim=self.sizes.qk_rope_head_dim, overlap=ratio == 4, use_fp4_cache=False, rms_norm_weight=gamma,
            rms_norm_eps=EPS,
        )  # fmt: skip

        def compress(inputs: torch.Tensor) -> None:
            self.vllm.states._SAVE_PARTIAL_STATES_KERNEL(*inputs.chunk(2, 1), bias, **shared)
            store()

        return compress

    def _select_paged(self) -> Callable[[torch.Tensor, torch.Tensor], None]:
        """From the indexer's queries and its heads' weights to `chosen`."""
        deep_gemm, top_k, work = self.vllm.deep_gemm, self.vllm.top_k.get_indexer_topk("auto"), self.work
        keys, lens, most = self.caches.compressed[1].memory, self.visible.view(-1, 1), work.length // work.ratio
        multiprocessors = torch.cuda.get_device_properties().multi_processor_count
        plan = deep_gemm.get_paged_mqa_logits_metadata(lens, keys.shape[1], multiprocessors)

        def select(q: torch.Tensor, weights: torch.Tensor) -> None:
            queries = q.unsqueeze(1), None
            scores = deep_gemm.fp8_fp4_paged_mqa_logits(
                queries, keys.unsqueeze(2), weights, lens, work.table, plan, most
            )
            top_k(scores, lens, 1, self.chosen, self.sizes.index_topk, most)

        return select

    def _select_gathered(self) -> Callable[[torch.Tensor, torch.Tensor], None]:
        """Likewise for a prompt, whose scores are made in runs of rows that fit vLLM's budget."""
        deep_gemm, top_k, work = self.vllm.deep_gemm, self.vllm.top_k.get_indexer_topk("auto"), self.work
        pool, count, starts = (
            self.caches.compressed[1].memory,
            work.length // work.ratio,
            torch.zeros_like(self.visible),
        )
        codes = pool.new_empty(count, self.sizes.index_head_dim).view(torch.float8_e4m3fn)
        scales, totals = pool.new_empty(count, 4), self.visible.new_tensor([0, count])
        keys, rows = (codes, scales.view(torch.float32).squeeze(1)), self.vllm.indexer.dense_logits_rows(count)

        def select(q: torch.Tensor, weights: torch.Tensor) -> None:
            torch.ops._C_cache_ops.cp_gather_indexer_k_quant_cache(pool, codes, scales, work.table, totals)
            for run in (slice(first, first + rows) for first in range(0, len(q), rows)):
                bounds = starts[run], self.visible[run]
                scores = deep_gemm.fp8_fp4_mqa_logits((q[run], None), keys, weights[run], *bounds, count)
                top_k.forward_prefill(scores, *bounds, self.chosen[run], self.sizes.index_topk)

        return select

    def _decode(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """From the queries to the heads' outputs. The first call plans for the later ones."""
        work, caches, flashmla, width = self.work, self.caches, self.vllm.flashmla, self.sizes.head_dim
        windows, is_valid = caches.windows(), torch.ones_like(self.owners, dtype=torch.bool)
        attend = functools.partial(
            flashmla.flash_mla_with_kvcache, k_cache=caches.window.memory.unsqueeze(2), block_table=None,
            cache_seqlens=None, head_dim_v=width, tile_scheduler_metadata=flashmla.FlashMLASchedMeta(),
            softmax_scale=width**-0.5, is_fp8_kvcache=True, indices=windows, attn_sink=self.model.sinks,
            topk_length=torch.full_like(self.owners, windows.shape[2]),
        )  # fmt: skip
        if not work.ratio:
            return lambda q: attend(q.unsqueeze(1))[0].squeeze(1)
        pool = caches.compressed[0].memory.unsqueeze(2)
        listed = None if self.sizes.index_topk else (caches.all_rows(as_slots=True), self.visible)

        def decode(q: torch.Tensor) -> torch.Tensor:
            slots, lens = listed or self.vllm.ops.compute_global_topk_indices_and_lens(
                self.chosen, self.owners, work.table, pool.shape[1], is_valid
            )
            extra = {"extra_k_cache": pool, "extra_indices_in_kvcache": slots.unsqueeze(1), "extra_topk_length": lens}
            return attend(q.unsqueeze(1), **extra)[0].squeeze(1)

        return decode

    def _prefill(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """Likewise for a prompt, whose rows are first gathered in bfloat16: the compressed ones, then the windows'."""
        work, caches, ops, window = self.work, self.caches, self.vllm.ops, self.sizes.sliding_window
        compressed, recent = work.ratio and work.length // work.ratio, min(work.new + window - 1, work.length)
        compressed_lens, recent_lens = (self.owners.new_tensor([each]) for each in (compressed, recent))
        rows = work.x.new_empty(1, compressed + recent, self.sizes.head_dim)
        listed = caches.all_rows(as_slots=False) if work.ratio and not self.sizes.index_topk else self.chosen
        picks = listed.shape[1] if work.ratio else 0

        def prefill(q: torch.Tensor) -> torch.Tensor:
            if work.ratio:
                pool, page_rows = caches.compressed[0].memory, PAGE_TOKENS // work.ratio
                ops.dequantize_and_gather_k_cache(rows, pool, compressed_lens, None, work.table, page_rows, 0)
            ops.dequantize_and_gather_k_cache(
                rows,
                caches.window.memory,
                work.seq_lens,
                recent_lens,
                caches.window_paging.table,
                WINDOW_PAGE,
                compressed,
            )
            indices, lens = ops.combine_topk_swa_indices(
                listed,
                work.cu_q_lens,
                work.seq_lens,
                recent_lens,
                window,
                work.ratio or 1,
                picks,
                rows.shape[1],
                compressed,
            )
            arguments = q, rows.view(-1, 1, q.shape[2]), indices.unsqueeze(1), q.shape[2] ** -0.5
            return self.vllm.flashmla.flash_mla_sparse_fwd(*arguments, attn_sink=self.model.sinks, topk_length=lens)[0]

        return prefill

    def _inputs(self) -> list[torch.Tensor]:
        """The first projection, each compressor's, and the weights of the indexer's heads."""
        x, model = self.work.x, self.model
        others = [functools.partial(torch.mm, x, each.matrix.T, out_dtype=torch.float32) for each in model.compressors]
        if self.sizes.index_topk:
            others.append(functools.partial(torch.nn.functional.linear, x, model.head_weights))
        streams = self.streams if len(x) <= self.vllm.envs.VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD else []
        return _together(streams, functools.partial(_linear, x, model.down), *others)

    def _queries(self, c: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Also caches the rows."""
        heads, caches = self.sizes.num_attention_heads, self.caches
        return torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
            _linear(c, self.model.up).unflatten(1, (heads, -1)), rows, caches.window.memory.flatten(1),
            caches.window_paging.new, self.positions, self.cos_sin, heads, EPS, WINDOW_PAGE,
        )  # fmt: skip

    def _index_queries(self, c: torch.Tensor, key_inputs: torch.Tensor, weights: torch.Tensor) -> Any:
        """In fp8, and the weights with their scales. Also compresses the keys."""
        heads, width = self.sizes.index_n_heads, self.sizes.index_head_dim

        def queries() -> Any:
            assert self.model.index_up
            q = _linear(c, self.model.index_up).unflatten(1, (heads, width))
            return self.vllm.ops.fused_indexer_q_rope_quant(
                self.positions, q, self.cos_sin, weights, width**-0.5, heads**-0.5
            )

        return _together(self.streams[2:], queries, lambda: self.compressors[1](key_inputs), main_first=True)[0]

    def _output(self, heads: torch.Tensor) -> torch.Tensor:
        groups, matrix = self.sizes.o_groups, self.model.out_down
        tokens = self.vllm.ops.fused_inv_rope_fp8_quant(
            heads, self.positions, self.cos_sin, groups, heads.shape[1] // groups
        )
        weights = tuple(each.unflatten(0, (groups, -1)) for each in (matrix.values, matrix.scales))
        middle = heads.new_empty(len(heads), groups, self.sizes.o_lora_rank)
        self.vllm.deep_gemm.fp8_einsum("bhr,hdr->bhd", tokens, weights, middle, recipe=(1, 128, 128))
        return _linear(middle.flatten(1), self.model.out_up)

    def __call__(self) -> Outcome:
        (down, *pooled), gammas, selects = self._inputs(), self.model.gammas, bool(self.sizes.index_topk)
        c, rows = self.vllm.norm.fused_q_kv_rmsnorm(*down.split([len(each) for each in gammas], 1), *gammas, EPS)
        others: list[Branch] = [lambda: self._index_queries(c, *pooled[1:])] if selects else []
        others += [lambda: self.compressors[0](pooled[0])] if pooled else []
        q, *results = _together(self.streams, lambda: self._queries(c, rows), *others, main_first=not selects)
        if selects:
            self.chosen.fill_(-1)
            self.select(*results[0])
        return Outcome(
            self._output(self.attend(q)), Positions(self.chosen), [each.cache for each in self.caches.compressed]
        )


def _overlapped(work: V4Layer, model: Model) -> _Layer:
    serves(work.ratio > 0)
    return _Layer(True, work, model)


CALLS: Calls = {
    V4Layer: {
        "vLLM's kernels (one stream)": functools.partial(_Layer, False),
        "vLLM's kernels (overlapped)": _overlapped,
    }
}
