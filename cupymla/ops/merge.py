"""Attention over the union of two disjoint sets of keys."""

from __future__ import annotations

from typing import Any

from .. import runtime
from ..cuda import merge as cuda
from ..reference import merge as reference
from ..runtime import ExecContext
from ..specs import checks
from ..specs.chunks import KEEP, TAKE


def merge_states(
    out_a: Any,
    lse_a: Any,
    out_b: Any,
    lse_b: Any,
    *,
    cu_q_lens: Any = None,
    ops: Any = None,
    out: Any = None,
    lse_out: Any = None,
) -> tuple[Any, Any]:
    """Merge the results of attending the same queries to two sets of keys.

    Args:
        out_a: [T, H, D]. It may be float32 beside a 16-bit `out_b`, so that many merges do not pile up rounding.
        lse_a: float32 [T, H]; or [T, H, 2], holding (max, sum of exp(score - max)) of the scaled scores.
        out_b: [T, H, D].
        lse_b: in the form of `lse_a`.
        cu_q_lens: [B + 1] running totals of tokens. Those past the last total give 0 and -inf.
        ops: [B], with `cu_q_lens`: 0 keeps a, 1 merges, 2 takes b. A side that is unused or empty may hold anything.
        out: [T, H, D] of any floating dtype, written in place; it may be `out_a` or `out_b`.
        lse_out: in the form of `lse_a`, written in place; it may be `lse_a` or `lse_b`.

    Returns:
        The merged output, by default in the dtype of `out_a`, and its statistics in the form given.
    """
    a = checks.floats(out_a, "out_a", ("tokens", "heads", "width"))
    b = checks.floats(out_b, "out_b", a.shape)
    of_a = runtime.view(lse_a, "lse_a")
    checks.floats(of_a, "lse_a", (*a.shape[:2], 2) if len(of_a.shape) > 2 else a.shape[:2], "float32")
    of_b = checks.floats(lse_b, "lse_b", of_a.shape, "float32")
    given = checks.output(out, "out", None, a.shape)
    given_lse = None
    if lse_out is not None:
        given_lse = checks.mutable(checks.floats(lse_out, "lse_out", of_a.shape, "float32"), "lse_out")
    totals = None if cu_q_lens is None else checks.some_totals(cu_q_lens, "cu_q_lens")
    choices = None if ops is None else runtime.integers(ops, "ops")
    if choices is not None:
        if totals is None:
            raise ValueError("cu_q_lens: expected running totals, since ops has an entry a sequence, got None")
        checks.shape(choices, "ops", (totals.shape[0] - 1,))

    data = {"out_a": a, "lse_a": of_a, "out_b": b, "lse_b": of_b}
    inputs = {**data, "cu_q_lens": totals, "ops": choices}
    checks.apart("out", given, inputs, ["out_a", "out_b"])
    checks.apart("lse_out", given_lse, {**inputs, "out": given}, ["lse_a", "lse_b"])
    with ExecContext({**inputs, "out": given, "lse_out": given_lse}) as ctx:
        if (values := checks.known(ctx, totals, "cu_q_lens")) is not None:
            checks.totals(values, "cu_q_lens", a.shape[0])
        if (values := checks.known(ctx, choices, "ops")) is not None:
            checks.within(values, "ops", KEEP, TAKE, "keep a, merge, take b")
        result, lse = given or ctx.empty(a.shape, a.dtype), given_lse or ctx.empty(of_a.shape, "float32")
        if ctx.on_host:
            sides = a.numpy(), of_a.numpy(), b.numpy(), of_b.numpy()
            reference.merge_states(*sides, totals, choices, result.numpy(), lse.numpy())
        else:
            cuda.merge_states(ctx, a, of_a, b, of_b, totals, choices, result, lse)
        return out if given else ctx.result(result), lse_out if given_lse else ctx.result(lse)
