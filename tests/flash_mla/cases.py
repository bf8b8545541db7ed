"""Random calls in FlashMLA's shapes, with their results by the plain formula. All that a call must not read is NaN."""

import numpy as np

from tests.runtime.test_arrays import to_torch
from tests.support import BF16, E4M3, TOLERANCE, assert_close, visibility

OUTSIDE = [-1, -7, -(2**31), 2**31 - 1]


def put(place, values, dtype=None):
    return None if values is None else to_torch(np.asarray(values, dtype), place.device)


def padded(tensor):
    """The same values in an array that is longer along every axis."""
    whole = tensor.new_zeros([size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 16])
    return whole[tuple(map(slice, tensor.shape))].copy_(tensor)


def softmax(q, rows, value_dim, scale, sinks=None):
    """One query [H, D] on rows [L, kv_heads, D] in float64: its out, largest scores and lse."""
    rows = np.float64(rows).repeat(len(q) // rows.shape[1], 1)
    scores = np.einsum("hd,lhd->hl", np.float64(q), rows) * scale
    if not len(rows):
        return np.zeros((len(q), value_dim)), np.full(len(q), -np.inf), np.full(len(q), np.inf)
    lse = np.logaddexp.reduce(scores, 1)
    weights = np.exp(scores - (lse if sinks is None else np.logaddexp(lse, sinks))[:, None])
    return np.einsum("hl,lhd->hd", weights, rows[..., :value_dim]), scores.max(1), lse


def _bytes(values):
    return np.ascontiguousarray(values).view(np.uint8)


def fp8_pages(rng, live, width):
    """The bytes [pages, page_size, 1, 656 or 584] of random rows, and their values. Scales are powers of two."""
    groups, size = (4, 128) if width == 576 else (7, 64)
    codes = (rng.standard_normal((*live.shape, groups, size)) * 4).astype(E4M3)
    powers, rope = rng.integers(-5, -1, (*live.shape, groups)), rng.standard_normal((*live.shape, 64)).astype(BF16)
    latent = (np.float64(codes) * 2.0 ** powers[..., None]).reshape(*live.shape, -1)
    codes = _bytes(codes).reshape(latent.shape)
    if width == 576:
        parts = [np.concatenate([codes, _bytes(np.float32(2.0**powers)), _bytes(rope)], 2)]
    else:
        parts = [np.concatenate([codes, _bytes(rope)], 2), np.uint8(np.pad(powers + 127, [(0, 0), (0, 0), (0, 1)]))]
    pages = np.hstack([np.where(live[..., None], part, np.uint8(0xFF)).reshape(len(live), -1) for part in parts])
    return pages.reshape(*live.shape, 1, -1), np.concatenate([latent, np.float64(rope)], 2)[:, :, None]


def cache(place, rng, live, width, kv_heads, format):
    """A `k_cache` whose rows are NaN where `live [pages, page_size]` is not set, and its values by slot."""
    if format == "fp8":
        stored, values = fp8_pages(rng, live, width)
        size = stored[0].size
        memory = put(place, np.pad(stored.reshape(-1, size), [(0, 0), (0, -size % 16 + 32)]).view(E4M3))
        tensor = memory[:, :size].view(stored.shape)
    else:
        values = np.where(live[..., None, None], rng.standard_normal((*live.shape, kv_heads, width)), np.nan)
        tensor = put(place, values := values.astype(format))
    return tensor, np.float64(values).reshape(-1, kv_heads, width)


def sinks(rng, heads):
    return np.float32(np.r_[np.inf, -np.inf, rng.normal(4, 3, heads)][:heads])


class Case:
    """`arguments` are the call's keywords. `want` is what it should give."""

    def __init__(self, place, rng, shape, dtype):
        self.dtype, self.q = dtype, (3 * rng.standard_normal(shape)).astype(dtype)
        self.scale, self.arguments = shape[-1] ** -0.5, {"q": put(place, self.q)}

    def _decoded(self, rows_of, value_dim, sinks=None):
        batch, tokens, heads, _ = self.q.shape
        out, lse = np.zeros((batch, tokens, heads, value_dim)), np.zeros((batch, heads, tokens))
        for b, j in np.ndindex(batch, tokens):
            out[b, j], _, lse[b, :, j] = softmax(self.q[b, j], rows_of(b, j), value_dim, self.scale, sinks)
        return out, lse

    def assert_right(self, got, lse_tolerance=2e-4):
        (out, *others), device = got, self.arguments["q"].device
        assert [tuple(each.shape) for each in got] == [each.shape for each in self.want]
        assert [str(each.dtype) for each in got] == [f"torch.{self.dtype}"] + ["torch.float32"] * len(others)
        assert out.is_contiguous() and all(each.device == device for each in got)
        assert_close(out, self.want[0], TOLERANCE[self.dtype])
        for each, want in zip(others, self.want[1:], strict=True):
            assert_close(each, want, lse_tolerance, 1e-6)


class Dense(Case):
    def __init__(
        self, place, rng, lengths, tokens=2, heads=6, kv_heads=1, widths=(576, 512), page_size=64, dtype="bfloat16",
        format=None, causal=True, columns=None,
    ):  # fmt: skip
        super().__init__(place, rng, (len(lengths), tokens, heads, widths[0]), dtype)
        columns = columns or max(lengths) // page_size + 2
        table = rng.permutation(len(lengths) * columns).reshape(-1, columns)
        slots = [(own[:, None] * page_size + np.arange(page_size)).ravel() for own in table]
        slots = [own[:length] for own, length in zip(slots, lengths, strict=True)]
        live = np.isin(np.arange(table.size * page_size), np.concatenate(slots)).reshape(-1, page_size)
        k_cache, rows = cache(place, rng, live, widths[0], kv_heads, format or dtype)
        table = np.where(live.any(1)[table], table, rng.choice(OUTSIDE, table.shape))
        self.arguments |= {"k_cache": k_cache, "block_table": put(place, table, np.int32), "head_dim_v": widths[1]}
        self.arguments |= {"cache_seqlens": put(place, lengths, np.int32), "causal": causal}
        self.arguments["is_fp8_kvcache"] = format == "fp8"
        self.want = self._decoded(lambda b, j: rows[slots[b][visibility(tokens, lengths[b], causal)[j]]], widths[1])


def _selection(rng, shape, size, with_lens):
    """Slots of which some lie outside, their lengths, which of them count, and which rows those name."""
    slots = rng.choice(rng.permutation(size)[: size // 2], shape)
    slots = np.where(rng.random(shape) < 0.2, rng.choice([*OUTSIDE, size], shape), slots)
    slots[0] = size
    lens = rng.integers(shape[2] + 1, size=shape[0]) if with_lens else None
    counts = (slots >= 0) & (slots < size) & (lens is None or np.arange(shape[2]) < lens[:, None, None])
    return slots, lens, counts, np.isin(np.arange(size), slots[counts])


class Sparse(Case):
    NAMES = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")

    def __init__(
        self, place, rng, batch=4, tokens=2, heads=6, kv_heads=1, width=576, format="fp8", dtype="bfloat16",
        with_lens=True, with_sinks=True, caches=((5, 61, 150), (40, 2, 70)),
    ):  # fmt: skip
        """`caches` has the pages, the page size and the top k of each."""
        super().__init__(place, rng, (batch, tokens, heads, width), dtype)
        parts, logits = [], sinks(rng, heads) if with_sinks else None
        for names, (pages, page_size, k) in zip(self.NAMES, caches, strict=False):
            slots, lens, counts, live = _selection(rng, (batch, tokens, k), pages * page_size, with_lens)
            k_cache, rows = cache(place, rng, live.reshape(pages, page_size), width, kv_heads, format)
            self.arguments |= zip(names, (k_cache, put(place, slots, "i"), put(place, lens, "i")), strict=True)
            parts.append((rows, slots, counts))
        self.arguments |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512}
        self.arguments |= {"is_fp8_kvcache": format == "fp8", "attn_sink": put(place, logits)}
        self.want = self._decoded(
            lambda b, j: np.concatenate([rows[slots[b, j, counts[b, j]]] for rows, slots, counts in parts]), 512, logits
        )


class Prefill(Case):
    def __init__(
        self, place, rng, tokens=7, heads=6, kv_heads=1, width=576, keys=200, k=150, dtype="bfloat16", with_lens=True,
        with_sinks=True, scale=0.03,
    ):  # fmt: skip
        super().__init__(place, rng, (tokens, heads, width), dtype)
        slots, lens, counts, live = _selection(rng, (tokens, kv_heads, k), keys, with_lens)
        kv, rows = cache(place, rng, live[:, None], width, kv_heads, dtype)
        logits, group = sinks(rng, heads) if with_sinks else None, heads // kv_heads
        self.arguments |= {"kv": kv[:, 0], "indices": put(place, slots, "i"), "sm_scale": scale}
        self.arguments |= {"attn_sink": put(place, logits), "topk_length": put(place, lens, "i")}
        self.want = np.zeros((tokens, heads, 512)), np.zeros((tokens, heads)), np.zeros((tokens, heads))
        for token, head in np.ndindex(tokens, kv_heads):
            own, seen = slice(head * group, (head + 1) * group), slots[token, head, counts[token, head]]
            results = softmax(
                self.q[token, own], rows[seen, head, None], 512, scale, logits[own] if with_sinks else None
            )
            for want, result in zip(self.want, results, strict=True):
                want[token, own] = result
