"""What a request's history, bias and grammar do to its logits before a token is drawn."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .. import runtime
from ..cuda import adjust_logits as cuda
from ..reference import adjust_logits as reference
from ..runtime import HOST, Array, ExecContext, Integers
from ..specs import checks
from ..specs.requests import PADDING, Adjustments, Setting, bias_pair
from .requests import by_request, check_tokens, check_values, logits_of, setting


def adjust_logits(
    logits: Any,
    *,
    prompt_tokens: Any = None,
    output_tokens: Any = None,
    repetition_penalty: Any = 1,
    presence_penalty: Any = 0,
    frequency_penalty: Any = 0,
    bias: Any = None,
    bitmask: Any = None,
    out: Any = None,
) -> Any:
    """The logits after the bias, the penalties and the mask, in that order. They are float32 unless `out` is given.

    Each penalty is a scalar, or one value for each request.

    Args:
        logits: [rows, V], where each request owns as many neighbouring rows; or [requests, rows each, V].
        prompt_tokens: [B, any length], padded anywhere with -1.
        output_tokens: likewise. Where a request has G + 1 rows, the last G columns are its drafts, which are
            `accept`'s candidates[:, 1:]. Row i counts the first i of them.
        repetition_penalty: divides the positive logits of the prompt's and the output's tokens, and multiplies their
            negative ones.
        presence_penalty: is subtracted from the logits of the output's tokens.
        frequency_penalty: is subtracted from them once for each time that they occur.
        bias: (tokens, values), both [B, n]. The values are added, but not where the token is -1.
        bitmask: int32, in the shape of `logits` but for a last axis of ceil(V / 32). Token t gets -inf unless bit
            t % 32 of word t // 32 is set.
        out: in the shape of `logits` and of any floating dtype, written in place; it may be `logits`.
    """
    given, (bias_tokens, bias_values) = logits_of(logits), bias_pair(bias)
    sources = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens, "bias tokens": bias_tokens}
    tables = {name: runtime.integers(each, name, 2) for name, each in sources.items() if each is not None}
    penalties = {
        "repetition_penalty": setting(repetition_penalty, "repetition_penalty"),
        "presence_penalty": setting(presence_penalty, "presence_penalty"),
        "frequency_penalty": setting(frequency_penalty, "frequency_penalty"),
    }
    rows = _by_request(given, tables, penalties)
    values = None
    if bias is not None:
        values = checks.axes(runtime.reals(bias_values, "bias values"), "bias values", tables["bias tokens"].shape)
    mask = None if bitmask is None else _bitmask(bitmask, given, rows)
    target = checks.output(out, "out", None, given.shape)

    inputs = {"logits": given, **tables, **penalties, "bias values": values, "bitmask": mask}
    checks.apart("out", target, inputs, ["logits"])
    if mask and mask.device == HOST:  # a grammar fills it on the host, wherever the logits are
        inputs["bitmask"] = mask.numpy()
    with ExecContext({**inputs, "out": target}) as ctx:
        check_values(ctx, penalties)
        known = {name: check_tokens(ctx, each, name, given.shape[-1]) for name, each in tables.items()}
        _check_bias(known.get("bias tokens"), checks.known(ctx, values, "bias values"))
        adjustments = Adjustments(
            tables.get("prompt_tokens"), tables.get("output_tokens"), **penalties,
            bias_tokens=tables.get("bias tokens"), bias_values=values, bitmask=inputs["bitmask"],
        )  # fmt: skip
        result = target or ctx.empty(given.shape, "float32")
        if ctx.on_host:
            reference.adjust_logits(rows.numpy(), adjustments, _grouped_like(result, rows).numpy())
        else:
            cuda.adjust_logits(ctx, rows, adjustments, _grouped_like(result, rows))
        return out if target else ctx.result(result)


def _by_request(logits: Array, tables: dict[str, Integers], penalties: dict[str, Setting]) -> Array:
    first = next(iter(tables), "") if len(logits.shape) == 2 else ""
    rows = by_request(logits, tables[first].shape[0] if first else None, penalties, first)
    for name, table in tables.items():
        checks.axes(table, name, (rows.shape[0], "length"))
        checks.count(table.shape[1], f"the width of {name}", 0, checks.LONGEST)
    if "output_tokens" in tables and (width := tables["output_tokens"].shape[1]) < rows.shape[1] - 1:
        wanted = f"at least {rows.shape[1] - 1} columns, for the drafts of a request with {rows.shape[1]} rows"
        raise ValueError(f"output_tokens: expected {wanted}, got {width}")
    return rows


def _grouped_like(array: Array, rows: Array) -> Array:
    if len(array.shape) == 3:
        return array
    strides = rows.shape[1] * array.strides[0], *array.strides
    return replace(array, shape=(*rows.shape[:2], array.shape[1]), strides=strides)


def _bitmask(source: object, logits: Array, rows: Array) -> Array:
    """Three axes of logits may also have a mask of two, which is what a grammar's library makes."""
    mask, words = runtime.view(source, "bitmask"), -(-logits.shape[-1] // 32)
    if mask.dtype not in ("int32", "uint32"):
        raise TypeError(f"bitmask: expected int32 or uint32, got {mask.dtype}")
    if mask.shape not in ((*logits.shape[:-1], words), (rows.shape[0] * rows.shape[1], words)):
        wanted = f"shape {(*logits.shape[:-1], words)}, with a bit for each of the {logits.shape[-1]} logits of a row"
        raise ValueError(f"bitmask: expected {wanted}, got {mask.shape}")
    return _grouped_like(mask, rows)


def _check_bias(tokens: np.ndarray | None, values: np.ndarray | None) -> None:
    if tokens is not None and values is not None and (bad := values[(tokens != PADDING) & ~(values < 3.4e38)]).size:
        raise ValueError(f"bias values: expected finite numbers or -inf, got {bad[0]}")
