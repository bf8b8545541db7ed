"""From logits to probabilities, to tokens, and to the drafts that are kept."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..cuda import sampling as cuda
from ..reference import sampling as reference
from ..runtime import ITEM_BYTES, ExecContext, Integers
from ..specs import checks
from ..specs.requests import Drafts, Verdict
from ..specs.trees import LARGEST_TREE
from .requests import Batch, logits_of


class Accepted(NamedTuple):
    num_correct: Any
    """int32 [B], the drafts that are kept."""
    bonus: Any
    """int64 [B], the token that follows them. It is not cached yet."""
    trimmed: Any
    """int32 [B], accepted drafts that `verify_lens` took off."""
    commit_lens: Any
    """int32 [B], num_correct + 1: the candidates that are kept, and the tokens that are emitted."""
    seq_lens: Any
    """[B], prefix_lens + commit_lens, in the dtype of `prefix_lens`; None without them."""
    path: Any
    """int32 [B, G + 1], the candidates of a tree that are kept, from the root and padded with -1; None for chains."""


def softmax(logits: Any, temperature: Any = 1.0, *, top_k: Any = None, top_p: Any = None, min_p: Any = None) -> Any:
    """The float32 probabilities from which `sample` draws, in the shape of `logits`. The settings are as there."""
    given = logits_of(logits)
    batch = Batch(given, None, None, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    with batch.ctx() as ctx:
        requests, out = batch.requests(ctx), ctx.empty(given.shape, "float32")
        if ctx.on_host:
            reference.softmax(requests, out.numpy().reshape(math.prod(out.shape[:-1]), out.shape[-1]))
        else:
            cuda.softmax(ctx, requests, out)
        return ctx.result(out)


def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    uniforms: Any = None,
    seeds: Any = None,
    offsets: Any = None,
    seeded: Any = None,
    return_logprobs: bool = False,
) -> Any:
    """An int64 token for each row of logits. Each setting is a scalar, or one value for each request.

    Args:
        logits: [rows, V], where each request owns as many neighbouring rows; or [requests, rows each, V].
        temperature: 0 takes the largest logit, the first among equals.
        top_k: keeps the k likeliest tokens; 0 or less is off. Every filter keeps ties with its last token.
        top_p: then keeps the fewest likeliest that total at least this.
        min_p: then keeps those at least this share as likely as the likeliest.
        uniforms: in [0, 1), one for each row. It takes the first token whose running total exceeds u * total.
        seeds: instead of `uniforms`. With neither, draws are fresh, on each replay of a graph too.
        offsets: beside `seeds`; advance them each step.
        seeded: beside `seeds`; false for requests that draw afresh. A None in a list of seeds says the same.
        return_logprobs: also return the tokens' float32 log-probabilities, as (tokens, logprobs).
    """
    given = logits_of(logits)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    batch = Batch(given, None, uniforms, seeds=seeds, offsets=offsets, seeded=seeded, **filters)
    with batch.ctx() as ctx:
        requests, tokens = batch.requests(ctx), ctx.empty(given.shape[:-1], "int64")
        logprobs = ctx.empty(tokens.shape, "float32") if return_logprobs else None
        if ctx.on_host:
            reference.sample(requests, tokens.numpy().reshape(-1), logprobs.numpy().reshape(-1) if logprobs else None)
        else:
            cuda.sample(ctx, requests, tokens, logprobs)
        return (ctx.result(tokens), ctx.result(logprobs)) if logprobs else ctx.result(tokens)


def accept(
    candidates: Any,
    logits: Any,
    *,
    draft_probs: Any = None,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    greedy: Any = None,
    uniforms: Any = None,
    seeds: Any = None,
    offsets: Any = None,
    seeded: Any = None,
    verify_lens: Any = None,
    prefix_lens: Any = None,
    parents: Any = None,
    return_logprobs: bool = False,
) -> Any:
    """Verify drafts, so that the tokens emitted follow the target's distribution. Returns an `Accepted`.

    The settings that are not listed here are those of `sample`.

    Args:
        candidates: [B, G + 1], the last committed token and G drafts. Fewer drafts are padded with -1.
        logits: [B * (G + 1), V] or [B, G + 1, V], the target's; row i predicts what follows candidate i.
        draft_probs: [B, G, V], from which each draft was drawn; None for drafts chosen with certainty.
        greedy: [B], true for requests that take the largest logit whatever their temperature.
        uniforms: [B, G + 1], one for each draft and the last for the final draw.
        verify_lens: [B], the most candidates that may be kept.
        prefix_lens: [B], the cached lengths before candidate 0.
        parents: [B, G + 1] makes the candidates a tree: -1 for the root, and parents before their children.
        return_logprobs: also return those of the emitted tokens, float32 [B, G + 1] padded with 0.
    """
    given, tokens = logits_of(logits), runtime.integers(candidates, "candidates", 2)
    (count, width), vocabulary = tokens.shape, given.shape[-1]
    checks.count(width, "candidates' width", 1)
    checks.axes(given, "logits", (count, width, vocabulary) if len(given.shape) == 3 else (count * width, vocabulary))
    drafted = None if draft_probs is None else checks.floats(draft_probs, "draft_probs", (count, width - 1, vocabulary))
    tree = None if parents is None else runtime.integers(parents, "parents", 2)
    batch = Batch(
        given, count, uniforms, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, greedy=greedy,
        seeds=seeds, offsets=offsets, seeded=seeded, verify_lens=verify_lens, prefix_lens=prefix_lens,
    )  # fmt: skip
    with batch.ctx(candidates=tokens, draft_probs=drafted, parents=tree) as ctx:
        requests = batch.requests(ctx)
        if tree is not None:
            _check_tree(ctx, tree, tokens.shape)
        drafts = Drafts(tokens, drafted, tree, batch.settings["verify_lens"], batch.settings["prefix_lens"])
        length_dtype = _integer_dtype(prefix_lens)
        _check_room(ctx, drafts.prefix_lens, length_dtype, width)
        verdict = Verdict(
            *(ctx.empty((count,), dtype) for dtype in ("int32", "int64", "int32", "int32")),  # type: ignore[arg-type]
            seq_lens=None if prefix_lens is None else ctx.empty((count,), length_dtype),
            path=None if tree is None else ctx.empty(tokens.shape, "int32"),
            logprobs=ctx.empty(tokens.shape, "float32") if return_logprobs else None,
        )  # type: ignore[misc]
        if ctx.on_host:
            reference.accept(requests, drafts, verdict)
        else:
            cuda.accept(ctx, requests, drafts, verdict)
        *results, logprobs = (each and ctx.result(each) for each in verdict)
        return (Accepted(*results), logprobs) if return_logprobs else Accepted(*results)


def _integer_dtype(source: object) -> str:
    dtype = runtime.view(source, "prefix_lens").dtype if hasattr(source, "__dlpack__") else "int64"
    return dtype if "int" in dtype else "int64"


def _check_room(ctx: ExecContext, prefix_lens: Integers, dtype: str, width: int) -> None:
    """`seq_lens` must not wrap around. In 32 bits no sequence is long enough, so the device need not be asked."""
    fetches = ITEM_BYTES[dtype] < 4 and not ctx.capturing
    values = ctx.download(prefix_lens, "prefix_lens") if fetches else checks.known(ctx, prefix_lens, "prefix_lens")
    if values is not None:
        why = f"so that {width} more tokens fit in {dtype}"
        checks.within(values.ravel(), "prefix_lens", 0, min(np.iinfo(dtype).max, 2**63 - 1) - width, why)


def _check_tree(ctx: ExecContext, parents: Integers, shape: tuple[int, ...]) -> None:
    checks.shape(parents, "parents", shape)
    if shape[1] > LARGEST_TREE:
        raise ValueError(f"parents: expected at most {LARGEST_TREE} candidates in a tree, got {shape[1]}")
    if (values := checks.known(ctx, parents, "parents")) is not None:
        columns = np.arange(shape[1])
        for row, column in np.argwhere((values >= columns) | (values < np.minimum(columns - 1, 0)))[:1]:
            wanted = "an earlier candidate" if column else "-1"
            raise ValueError(f"parents: expected {wanted} at [{row}, {column}], got {values[row, column]}")
