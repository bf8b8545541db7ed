"""The settings of requests as the sampling kernels read them: settings.cuh."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..runtime import Array, ExecContext
from ..specs.formats import FLOATS
from ..specs.requests import Setting
from . import inputs, views
from .jit.structs import Value, struct_named

LARGEST_VOCABULARY = 2**23
_REALS, _WHOLE = struct_named("Reals"), struct_named("Whole")
_REAL_TYPES = (*FLOATS, "float64", "int64")


def vocabulary(logits: Array) -> int:
    if logits.shape[-1] > LARGEST_VOCABULARY:
        raise ValueError(f"logits: expected a vocabulary of at most 2**23 on a GPU, got {logits.shape[-1]}")
    return logits.shape[-1]


def reals(ctx: ExecContext, values: Setting | None) -> Value:
    if not isinstance(values, Array):
        return _REALS(array=None, type=0, otherwise=0.0 if values is None else values.item())
    values = inputs.elements(ctx, values) if values.dtype in _REAL_TYPES else inputs.as_int64(ctx, values)
    by_request_and_row = replace(values, strides=(values.strides[0], values.strides[-1]))
    return _REALS(array=views.tensor(by_request_and_row), type=_REAL_TYPES.index(values.dtype), otherwise=0.0)


def whole(ctx: ExecContext, values: Setting) -> Value:
    if isinstance(values, np.ndarray):
        return _WHOLE(array=None, otherwise=values.item())
    return _WHOLE(array=views.integers(inputs.readable(ctx, values)), otherwise=0)
