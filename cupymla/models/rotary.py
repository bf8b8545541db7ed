"""A model's rotation, from its settings in either spelling: default, YaRN or LongRoPE."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .config import Config, Settings


class Rotation(NamedTuple):
    """A `Rotary` on the host, and what it adds to the scale of the scores."""

    frequencies: np.ndarray
    amplitude: float = 1.0
    original: int = 1
    growth: float = 0.0
    score_factor: float = 1.0


def _magnitude(stretch: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(stretch, 1))


def _yarn(settings: Settings, periods: np.ndarray, theta: float, stretch: float, original: int) -> Rotation:
    """Pairs that turn often within the original context keep their frequency, and slow ones are stretched."""

    def pair_that_turns(times: float) -> float:
        return len(periods) * math.log(original / (2 * math.pi * times)) / math.log(theta)

    fast, slow = (
        pair_that_turns(settings.number(key, usual, may_be_zero=True) or usual)
        for key, usual in (("beta_fast", 32), ("beta_slow", 1))
    )
    if settings.get("truncate", bool, True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(periods) - 1)
    stretched = np.clip((np.arange(len(periods), dtype=np.float32) - fast) / (slow - fast or 0.001), 0, 1)
    own, shared = (settings.number(key, 0, may_be_zero=True) for key in ("mscale", "mscale_all_dim"))
    amplitude = _magnitude(stretch, own) / _magnitude(stretch, shared) if own and shared else _magnitude(stretch)
    return Rotation((stretched / (stretch * periods) + (1 - stretched) / periods)[None], amplitude)


def _longrope(settings: Settings, periods: np.ndarray, stretch: float, original: int) -> Rotation:
    rows = []
    for key in ("short_factor", "long_factor"):
        factors = settings.get(key, list, [])
        if len(factors) != len(periods) or not all(type(each) in (int, float) and each > 0 for each in factors):
            raise ValueError(f"{key} in {settings.name}: expected {len(periods)} positive numbers, got {factors}")
        rows.append(1 / (np.array(factors, np.float32) * periods))
    return Rotation(np.stack(rows), math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1.0)


def rotation_of(config: Config, nope: int, rope: int) -> Rotation:
    family = config.family
    if not family.rotates:
        return Rotation(np.zeros((1, rope // 2), np.float32))
    name = "rope_scaling" if config.get("rope_scaling", dict) else "rope_parameters"
    settings = Settings(config.get(name, dict) or family.default_rotary, name)
    kind = settings.get("rope_type", str, settings.get("type", str, "default"))
    if kind not in ("default", "yarn", "longrope"):
        raise ValueError(f"rope_type in {name}: expected 'default', 'yarn' or 'longrope', got {kind!r}")
    whole = rope / (nope + rope) if family.rotary_of_whole_head else 1
    share = settings.number("partial_rotary_factor", config.number("partial_rotary_factor", whole))
    if not math.isclose(share, whole):
        raise ValueError(f"partial_rotary_factor: expected {whole}, which rotates the whole rope part, got {share}")

    theta = settings.number("rope_theta", config.number("rope_theta", family.theta))
    # Rounded as the models round them: far into a sequence, a frequency's last bit shows.
    periods = (theta ** (np.arange(0, rope, 2, dtype=np.float32) / rope).astype(np.float64)).astype(np.float32)
    growth = settings.number("llama_4_scaling_beta", 0, may_be_zero=True) if family.query_grows else 0
    rotation, key = Rotation((1 / periods)[None]), "original_max_position_embeddings"
    if kind == "default" and not growth:
        return rotation
    source = config if key in config else settings
    original = math.ceil(source.number(key) if key in source else config.number("max_position_embeddings"))
    if kind != "default":
        stretch = (
            settings.number("factor") if "factor" in settings else config.number("max_position_embeddings") / original
        )
        rotation = (
            _yarn(settings, periods, theta, stretch, original)
            if kind == "yarn"
            else _longrope(settings, periods, stretch, original)
        )
        rotation = rotation._replace(
            amplitude=settings.number("attention_factor", rotation.amplitude),
            score_factor=_magnitude(stretch, settings.number("mscale_all_dim", 0, may_be_zero=True)) ** 2,
        )
    return rotation._replace(original=original, growth=growth)
