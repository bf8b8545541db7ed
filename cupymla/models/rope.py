"""A model's RoPE, from its settings in either spelling: default, YaRN or LongRoPE."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .config import Config
from .settings import Settings, is_positive
from .unsupported import ROTARY_NEEDS, refuse

_KINDS = {"default": "default", "yarn": "yarn", "deepseek_yarn": "yarn", "longrope": "longrope", "su": "longrope"}
_ORIGINAL = "original_max_position_embeddings"


class Rope(NamedTuple):
    """A `Rotary` on the host, and what it adds to the scale of the scores."""

    frequencies: np.ndarray
    amplitude: float = 1.0
    original: int = 1
    growth: float = 0.0
    score_factor: float = 1.0


def _magnitude(stretch: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(stretch, 1))


def _yarn(settings: Settings, periods: np.ndarray, theta: float, stretch: float, original: int) -> Rope:
    """Pairs that turn often within the original context keep their frequency, and slow ones are stretched."""
    if theta <= 1:
        raise ValueError(f"rope_theta: expected more than 1 with YaRN, got {theta}")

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
    return Rope((stretched / (stretch * periods) + (1 - stretched) / periods)[None], amplitude)


def _longrope(settings: Settings, periods: np.ndarray, stretch: float, original: int) -> Rope:
    if original == 1:
        raise ValueError(f"{_ORIGINAL}: expected more than 1 with LongRoPE, got 1")
    rows = []
    for key in ("short_factor", "long_factor"):
        factors = settings.get(key, list, [])
        if len(factors) != len(periods) or not all(map(is_positive, factors)):
            raise ValueError(f"{key} in {settings.name}: expected {len(periods)} positive numbers, got {factors}")
        rows.append(1 / (np.array(factors, np.float32) * periods))
    return Rope(np.stack(rows), math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1.0)


def _check(config: Config, settings: Settings, nope: int, rope: int) -> None:
    """That they are one set of settings, which rotates the whole rope part."""
    refuse(settings, ROTARY_NEEDS)
    if nested := [key for key, value in settings.values.items() if isinstance(value, dict)]:
        raise ValueError(f"{settings.name}: expected one set of settings for all layers, got one for each of {nested}")
    if rope and (width := settings.integer("rope_dim", rope)) != rope:
        raise ValueError(f"rope_dim in {settings.name}: expected {rope}, the whole rope part, got {width}")
    if config.family.rotary_share_of is None:
        return
    whole = rope / (nope + rope) if config.family.rotary_share_of == "head" else 1
    key = config.spelling("partial_rotary_factor", "rotary_pct", "rotary_emb_fraction")
    share = settings.number("partial_rotary_factor", config.number(key, whole))
    if not math.isclose(share, whole):
        raise ValueError(f"{key}: expected {whole}, which rotates the whole rope part, got {share}")


def _original(*sources: tuple[Settings, str]) -> int:
    """The context length before it was stretched, from the first of these settings that is there."""
    source, key = next(((source, key) for source, key in sources if key in source), sources[-1])
    if (length := source.integer(key)) >= 2**31:
        raise ValueError(f"{key} in {source.name}: expected less than 2**31, got {length}")
    return length


def _stretched(config: Config, settings: Settings, rope: int) -> Rope:
    kind = settings.get(settings.spelling("rope_type", "type"), str, "default")
    if kind not in _KINDS:
        raise ValueError(f"rope_type in {settings.name}: expected 'default', 'yarn' or 'longrope', got {kind!r}")
    theta = settings.number("rope_theta", config.number("rope_theta", 1e4))
    if (other := config.number("rotary_emb_base", theta)) != theta:
        raise ValueError(f"rotary_emb_base in {config.name}: expected {theta}, as rope_theta is, got {other}")
    # Rounded as the models round them: far into a sequence, a frequency's last bit shows.
    periods = (theta ** (np.arange(0, rope, 2, dtype=np.float32) / rope).astype(np.float64)).astype(np.float32)
    if kind == "default":
        return Rope((1 / periods)[None])
    original = _original((config, _ORIGINAL), (settings, _ORIGINAL), (config, "max_position_embeddings"))
    stretch = settings.number("factor") if "factor" in settings else config.number("max_position_embeddings") / original
    embedding = (
        _yarn(settings, periods, theta, stretch, original)
        if _KINDS[kind] == "yarn"
        else _longrope(settings, periods, stretch, original)
    )
    mscale = settings.number("mscale_all_dim", 0, may_be_zero=True) if config.family.mscale_scales_scores else 0
    return embedding._replace(
        original=original,
        amplitude=settings.number("attention_factor", embedding.amplitude),
        score_factor=_magnitude(stretch, mscale) ** 2,
    )


def _with_growth(embedding: Rope, config: Config, settings: Settings) -> Rope:
    """Queries that grow with position, in transformers' spelling or in Mistral's own."""
    if growth := settings.number("llama_4_scaling_beta", 0, may_be_zero=True):
        original = _original((config, _ORIGINAL), (settings, _ORIGINAL), (config, "max_position_embeddings"))
    elif (own := config.section("llama_4_scaling")).values:
        growth, original = own.number("beta", may_be_zero=True), _original((own, _ORIGINAL))
    else:
        return embedding
    if len(embedding.frequencies) > 1 and original != embedding.original:
        raise ValueError(f"{_ORIGINAL} in llama_4_scaling: expected LongRoPE's {embedding.original}, got {original}")
    return embedding._replace(original=original, growth=growth)


def rope_of(config: Config, nope: int, rope: int, learned: np.ndarray | None = None) -> Rope:
    """`learned` holds the logarithm of a factor for each frequency."""
    settings = config.section("rope_scaling" if config.get("rope_scaling", dict) else "rope_parameters")
    if not config.rotates:
        return _with_growth(Rope(np.zeros((1, rope // 2), np.float32)), config, settings)
    _check(config, settings, nope, rope)
    with np.errstate(all="ignore"):
        embedding = _stretched(config, settings, rope)
        if learned is not None:
            factors = np.exp(learned.astype(np.float64)).astype(np.float32)
            embedding = embedding._replace(frequencies=embedding.frequencies * factors)
    if not np.isfinite(embedding.frequencies).all():
        raise ValueError(f"rope_theta and the factors in {settings.name} give frequencies that overflow float32")
    if not (is_positive(embedding.score_factor) and is_positive(embedding.amplitude**2)):
        raise ValueError(f"mscale, mscale_all_dim and attention_factor in {settings.name} scale scores out of float32")
    return _with_growth(embedding, config, settings)
