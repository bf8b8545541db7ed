"""Packed multi-head attention on expanded keys and values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..cuda import attention as cuda
from ..reference import attention as reference
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.options import AttentionOptions


def attention(
    q: Any, k: Any, v: Any, cu_q_lens: Any, cu_kv_lens: Any, *, scale: float, causal: bool = True, out: Any = None
) -> tuple[Any, Any]:
    """softmax(scale * q . k) . v, for each head and each sequence.

    Args:
        q: [T, H, Dk], the queries of all sequences, packed in order.
        k: [S, H, Dk], packed likewise.
        v: [S, H, Dv].
        cu_q_lens: [B + 1] running totals of queries. Tokens past the last total see no key.
        cu_kv_lens: [B + 1] running totals of keys.
        scale: of the scores.
        causal: of n queries on L keys, query j sees keys 0 to L - n + j.
        out: [T, H, Dv], written in place. It must not overlap the inputs.

    Returns:
        `out` in the queries' dtype, and float32 `lse [T, H]`. A query that sees no key gives 0 and -inf.
    """
    options = AttentionOptions.checked(scale, causal)
    q, k, v, q_totals, kv_totals, given = checked = check_shapes(q, k, v, cu_q_lens, cu_kv_lens, out)
    inputs: dict[str, Integers] = {"q": q, "k": k, "v": v, "cu_q_lens": q_totals, "cu_kv_lens": kv_totals}
    checks.apart("out", given, inputs)
    with ExecContext({**inputs, "out": given}) as ctx:
        for totals, name, array in ((q_totals, "cu_q_lens", q), (kv_totals, "cu_kv_lens", k)):
            if (values := checks.known(ctx, totals, name)) is not None:
                checks.totals(values, name, array.shape[0])
        result, lse = given or ctx.empty(checked.out_shape, q.dtype), ctx.empty(q.shape[:2], "float32")
        run(ctx, q, k, v, q_totals, kv_totals, options, result, lse)
        return out if given else ctx.result(result), ctx.result(lse)


def shared_rope_attention(
    q: Any, k_nope: Any, k_rope: Any, v: Any, cu_q_lens: Any, cu_kv_lens: Any, *,
    scale: float, causal: bool, out: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """`attention` on keys whose last columns, `k_rope [S, rope]`, all heads share. A GPU reads them in place."""
    options, whole_q = AttentionOptions.checked(scale, causal), checks.floats(q, "q", ("tokens", "heads", "width"))
    rope = checks.floats(k_rope, "k_rope", ("keys", "rope"), whole_q.dtype)
    nope = whole_q.shape[2] - rope.shape[1]
    checked = check_shapes(whole_q.narrowed(2, 0, nope), k_nope, v, cu_q_lens, cu_kv_lens, out)
    q_nope, k, v, q_totals, kv_totals, given = checked
    checks.shape(rope, "k_rope", (k.shape[0], rope.shape[1]))
    rope = replace(rope, shape=(k.shape[0], 1, rope.shape[1]), strides=(rope.strides[0], *rope.strides))
    inputs = {"q": whole_q, "k_nope": k, "k_rope": rope, "v": v, "cu_q_lens": q_totals, "cu_kv_lens": kv_totals}
    checks.apart("out", given, inputs)
    with ExecContext({**inputs, "out": given}) as ctx:
        result, lse = given or ctx.empty(checked.out_shape, k.dtype), ctx.empty(q_nope.shape[:2], "float32")
        if ctx.on_host:
            keys = np.concatenate([k.numpy(), rope.numpy().repeat(k.shape[1], 1)], 2)
            run(ctx, whole_q, runtime.view(keys, "k"), v, q_totals, kv_totals, options, result, lse)
        else:
            queries = q_nope, whole_q.narrowed(2, nope, rope.shape[2])
            cuda.attention(ctx, queries, (k, rope), v, q_totals, kv_totals, options, result, lse)
        return out if given else ctx.result(result), ctx.result(lse)


class Arguments(NamedTuple):
    q: Array
    k: Array
    v: Array
    cu_q_lens: Integers
    cu_kv_lens: Integers
    out: Array | None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:2], self.v.shape[2]


def check_shapes(q: Any, k: Any, v: Any, cu_q_lens: Any, cu_kv_lens: Any, out: Any = None) -> Arguments:
    """All checks that read no array, and so can be made while a function is traced."""
    q = checks.floats(q, "q", ("tokens", "heads", "width"))
    k = checks.floats(k, "k", ("keys", *q.shape[1:]), q.dtype)
    v = checks.floats(v, "v", (*k.shape[:2], "width"), q.dtype)
    q_totals, kv_totals = checks.some_totals(cu_q_lens, "cu_q_lens"), runtime.integers(cu_kv_lens, "cu_kv_lens")
    checks.shape(kv_totals, "cu_kv_lens", q_totals.shape)
    inputs = Arguments(q, k, v, q_totals, kv_totals, None)
    return inputs._replace(out=checks.output(out, "out", q.dtype, inputs.out_shape))


def run(
    ctx: ExecContext, q: Array, k: Array, v: Array, cu_q_lens: Integers, cu_kv_lens: Integers,
    options: AttentionOptions, out: Array, lse: Array,
) -> None:  # fmt: skip
    """On arguments that have been checked."""
    if ctx.on_host:
        data = q.numpy(), k.numpy(), v.numpy()
        reference.attention(*data, cu_q_lens, cu_kv_lens, options.scale, options.causal, out.numpy(), lse.numpy())
    else:
        cuda.attention(ctx, (q, None), (k, None), v, cu_q_lens, cu_kv_lens, options, out, lse)
