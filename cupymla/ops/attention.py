"""Packed multi-head attention on expanded keys and values."""

from __future__ import annotations

from typing import Any, NamedTuple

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
