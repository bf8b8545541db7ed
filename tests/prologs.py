"""Random weights for the prolog, and its formula in float64."""

from dataclasses import dataclass

import numpy as np

import cupymla
from tests.support import get, rounding_to


def to_int8(values, axis):
    top = np.abs(values).max(axis=axis, keepdims=True).astype(np.float32)
    factor = np.float32(127) / np.where(top == 0, np.float32(1), top)
    return np.rint(values.astype(np.float32) * factor).astype(np.int8), top / np.float32(127)


@dataclass
class Model:
    """x and gammas lie in ±1; matrices, cos and sin in ±`size`."""

    hidden: int = 320
    q_rank: int = 208
    heads: int = 5
    nope: int = 128
    rope: int = 64
    latent: int = 512
    dtype: str = "bfloat16"
    int8: tuple = ()
    smooth: bool = False
    biases: bool = False
    rope_pairs: str = "interleaved"
    eps: tuple = (1e-5, 1e-5)
    size: float = 0.1

    def __post_init__(self):
        self.rng, width = np.random.default_rng(4), self.q_rank or self.hidden
        shapes = {"uq": (width, self.heads * (self.nope + self.rope)), "dkv": (self.hidden, self.latent + self.rope)}
        shapes |= {"dq": (self.hidden, width)} if self.q_rank else {}
        self.arrays = made = {"w_dq": None, "gamma_q": self.uniform(width) if self.q_rank else None}
        made |= {"w_uk": self.uniform(self.heads, self.nope, self.latent, size=self.size)}
        made |= {"gamma_kv": self.uniform(self.latent)}
        for name, shape in shapes.items():
            made[f"w_{name}"] = self.uniform(*shape, size=self.size)
            if name in self.int8:
                made[f"w_{name}"], made[f"{name}_scale"] = to_int8(made[f"w_{name}"], axis=0)
            if self.biases and name != "uq":
                made[f"{name}_bias"] = self.uniform(shape[1])
        if self.smooth:
            made["smooth"] = self.rng.uniform(0.5, 2, (1, width)).astype(np.float32)

    def uniform(self, *shape, size=1.0):
        return ((self.rng.random(shape, np.float32) * 2 - 1) * np.float32(size)).astype(self.dtype)

    def tokens(self, count):
        return self.uniform(count, self.hidden), *self.uniform(2, count, self.rope, size=self.size)

    def weights(self, put, **changes):
        placed = {name: None if values is None else put(values) for name, values in self.arrays.items()}
        return cupymla.PrologWeights(**{**placed, "eps": self.eps, "rope_pairs": self.rope_pairs, **changes})

    def formula(self, x, cos, sin):
        """By name: the queries, and the rows before the cache stores them."""
        made, rounded = self.arrays, rounding_to(self.dtype)
        x, cos, sin = (each.astype(np.float64) for each in (x, cos, sin))

        def project(rows, name, row_scale=None):
            if name in self.int8 and row_scale is None:
                rows, row_scale = to_int8(rows, axis=1)
            parts = np.array_split(made[f"w_{name}"], 8, axis=1)
            sums = np.hstack([rows.astype(np.float64) @ part.astype(np.float64) for part in parts])
            sums = sums * row_scale * made[f"{name}_scale"] if name in self.int8 else sums
            return rounded(sums + np.float64(made.get(f"{name}_bias", 0)))

        def norm(values, gamma, eps):
            return rounded(values / np.sqrt(np.mean(values**2, axis=1, keepdims=True) + eps) * np.float64(gamma))

        def rotate(values, cos, sin):
            half, order = self.rope // 2, np.arange(self.rope)
            values = values[..., np.argsort(order % 2, stable=True)] if self.rope_pairs == "interleaved" else values
            return rounded(values * cos + np.roll(values, half, axis=-1) * np.where(order < half, -1, 1) * sin)

        c, c_scale = norm(project(x, "dq"), made["gamma_q"], self.eps[0]) if self.q_rank else x, None
        if "uq" in self.int8:
            c, c_scale = to_int8(c * made.get("smooth", 1), axis=1)
        q, kv = project(c, "uq", c_scale).reshape(len(x), self.heads, -1), project(x, "dkv")
        return {
            "q_latent": rounded(q[..., : self.nope].swapaxes(0, 1) @ np.float64(made["w_uk"])).swapaxes(0, 1),
            "q_rope": rotate(q[..., self.nope :], cos[:, None], sin[:, None]),
            "q_norm": c,
            "q_norm_scale": c_scale,
            "latent": norm(kv[:, : self.latent], made["gamma_kv"], self.eps[1]),
            "rope": rotate(kv[:, self.latent :], cos, sin),
        }


def assert_within(name, got, want, atol, rtol, share=0.005, of_largest=0.02):
    """All but a share are within the tolerance, and none is off by more than a part of its token's largest."""
    got, want = (get(each).astype(np.float64).reshape(len(want), -1) for each in (got, want))
    error = np.abs(got - want)
    missed = ~(error <= atol + rtol * np.abs(want))
    assert missed.sum() <= share * missed.size, f"{name}: {missed.mean():.2%} miss"
    assert (error <= of_largest * np.abs(want).max(axis=1, keepdims=True, initial=0)).all(), f"{name}: {error.max()}"
