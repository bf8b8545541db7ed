"""The means of one case: random arguments in random layouts, and the call on both sides."""

import contextlib
import functools
from dataclasses import replace

import numpy as np

from cupymla import PagedCache, runtime
from cupymla.kvcache.cache import memory_of
from tests.support import E4M3, FLOATS

from .memory import POISON, Arena, Laid, guarded_allocations, to_host

_WILD = [-(2**63), -(2**40), -(2**31), -65, -2, -1, 0, 1, 2, 63, 64, 65, 1000, 2**16, 2**24, 2**30, 2**31 - 1]
_WILD += [2**31, 2**32, 2**32 + 1, 2**40, 2**63 - 1]
_BANK_ROWS = 2048
STEP = {"float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}
"""By how much of a value another order of summation may move it. In 16 bits that is one flipped rounding."""


class Survived(Exception):
    """A wild case has ended, with its guards whole."""


@functools.cache
def _normals(dtype):
    return np.random.default_rng(0).standard_normal(2**21, np.float32).astype(dtype)


def _settings(profile):
    return {"format": profile.format, "scale": 0.5, "dtype": None if profile.format in FLOATS else profile.dtype}


@functools.lru_cache(maxsize=2)
def _stored_rows(profile):
    """The bytes of each part of many random rows, in the order of a fused one."""
    latent, rope = profile.widths[:2]
    cache = PagedCache(1, _BANK_ROWS, latent_dim=latent, rope_dim=rope, device="cpu", **_settings(profile))
    rows = np.random.default_rng(1).standard_normal((_BANK_ROWS, latent + rope), np.float32)  # not the queries' values
    cache.write(rows[:, :latent], rows[:, latent:], np.arange(_BANK_ROWS))
    parts = cache.latent, cache.latent[..., :0] if cache.scales is None else cache.scales, cache.rope
    return [np.ascontiguousarray(part[0]).view(np.uint8) for part in parts]


class Cache:
    """Fused or in parts. The `live` slots hold random rows, and the others poison."""

    def __init__(self, trial, pages, page_size, live, written=False):
        self.profile, self.size = trial.profile, pages * page_size
        picks, parts = trial.rng.integers(_BANK_ROWS, size=len(live)), []
        for bank in _stored_rows(trial.profile):
            part = np.full((self.size, bank.shape[1]), POISON, np.uint8)
            part[live] = bank[picks]
            parts.append(part.reshape(pages, page_size, bank.shape[1]))
        latent, scales, rope = parts
        if trial.profile.format == "fp8_v4":
            scales = np.pad(scales, ((0, 0), (0, 0), (0, 1)), constant_values=POISON)
        if trial.chance(0.5):
            if trial.profile.format in ("fp8_v4", "fp8_index"):
                runs = [each.reshape(pages, -1) for each in (np.concatenate([latent, rope], 2), scales)]
                self.parts = [trial.in_pages(np.hstack(runs).reshape(pages, page_size, -1), written)]
            else:
                self.parts = [trial.in_place(np.concatenate(parts, 2), written)]
        else:
            lay = trial.in_pages if trial.profile.format == "fp8_v4" else trial.in_place
            self.parts = [trial.in_place(latent, written), lay(scales, written), trial.in_place(rope, written)]

    def over(self, parts):
        if len(parts) == 1:
            return PagedCache.from_rows(parts[0], latent_dim=self.profile.widths[0], **_settings(self.profile))
        latent, scales, rope = (part if part.shape[2] else None for part in parts)
        return PagedCache.from_parts(latent, rope, scales, **_settings(self.profile))

    def rows(self, side):
        """The latents and the rope of all slots, "after" the call under test or as "wanted"."""
        return self.over([getattr(part, side) for part in self.parts]).read(range(self.size), dtype="float32")

    def assert_same_bytes(self):
        for part in self.parts:
            np.testing.assert_array_equal(part.after, part.wanted)

    def assert_stored_alike(self, got, want, of_largest=STEP["float32"]):
        """Of rows that were computed and then stored in this format. In 8 bits a group's scale may move too."""
        if self.profile.format in FLOATS:
            assert_rounded_alike(got, want, max(STEP[self.profile.dtype], STEP[self.profile.format]), of_largest)
        else:
            assert_rounded_alike(got, want, 2**-3 if "fp8" in self.profile.format else 0, 2**-6)
            differing = {row.tobytes() for row in got[(got != want).any(-1)]}  # a row may have been read many times
            assert len(differing) <= 2 + len(got) / 10

    def assert_written_alike(self, **settings):
        for got, want in zip(self.rows("after"), self.rows("wanted"), strict=True):
            self.assert_stored_alike(got, want, **settings)


class Trial:
    def __init__(self, rng, profile, on_gpu, wild):
        self.rng, self.profile, self.on_gpu, self.wild = rng, profile, on_gpu, wild

    def chance(self, share):
        return bool(self.rng.random() < share)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, most, least=0):
        """Uniform or log-uniform, and often beside a multiple of a tile."""
        size = int((most + 1) * self.rng.random() if self.chance(0.4) else (most + 1) ** self.rng.random())
        if self.chance(0.3):
            tile = self.pick(8, 16, 32, 64, 128)
            size = round(size / tile) * tile + self.pick(-1, 0, 1)
        return min(max(size, least), most)

    def normal(self, *shape, dtype=None):
        bank, count = _normals(dtype or self.profile.dtype), int(np.prod(shape))
        first = self.rng.integers(max(len(bank) - count, 1))
        return np.resize(bank[first : first + count], shape)

    def _strides(self, values, order, unit):
        strides, stride = [0] * values.ndim, values.itemsize
        for axis in reversed(order):
            strides[axis] = stride
            stride = -(-stride * max(values.shape[axis], 1) // unit) * unit + unit * self.pick(0, 0, 0, 1, 3)
        return strides

    def data(self, values):
        """An input. It may lie in any way: transposed, reversed, spread out or ill-aligned."""
        order, unit, shift = list(range(values.ndim)), 16, 0
        if self.chance(0.3):
            order[:-1] = self.rng.permutation(order[:-1])
        if odd := self.chance(0.2):
            order = self.rng.permutation(order) if self.chance(0.3) else order
            unit, shift = values.itemsize, values.itemsize * self.pick(0, 1, 3)
        strides = self._strides(values, order, unit)
        spread = self.pick(1, 1, 2)
        return Laid(values, tuple(each * self.pick(spread, -spread) if odd else each for each in strides), shift)

    def in_place(self, values, written=False):
        """A cache or an output: its last axis is contiguous, and its alignment the profile's."""
        order, alignment = [*range(values.ndim)], max(self.profile.alignment, values.itemsize)
        if self.chance(0.15):
            order[:-1] = order[-2::-1]
        return Laid(values, tuple(self._strides(values, order, alignment)), alignment % 16, written)

    def dense(self, values, written=False):
        return Laid(values, np.empty_like(values, order="C").strides, written=written)

    def matrices(self, heads, inner, outer):
        """Weights that keep the size of their inputs. Either of the last two axes may be the contiguous one."""
        values = (self.normal(heads, inner, outer, dtype="float32") / inner**0.5).astype(self.profile.dtype)
        return Laid(values, tuple(self._strides(values, self.pick([0, 1, 2], [0, 2, 1]), 16)))

    def gamma(self, width):
        """A norm's weight, in either type that checkpoints have."""
        return self.data(self.rng.uniform(0.5, 2, width).astype(self.pick("float32", self.profile.dtype)))

    def sinks(self, heads, share=0.3):
        logits = self.rng.choice([-np.inf, np.inf, -200, 200, *self.rng.normal(4, 4, 12)], heads)
        return self.data(np.float32(logits)) if self.chance(share) else None

    def frequencies(self, rotated):
        return self.dense(np.float32(self.pick(1e4, 1.6e5) ** -np.linspace(0, 1, rotated // 2, endpoint=False))[None])

    def in_pages(self, values, written=False):
        """Bytes of a cache whose every page is contiguous."""
        laid = self.in_place(values.reshape(len(values), -1))
        return Laid(values, (laid.strides[0], values.shape[2], 1), self.profile.alignment % 16, written)

    def out(self, *shape, dtype=None, optional=True):
        if optional and self.profile.alignment == 16 and self.chance(0.4):
            return None
        return self.in_place(np.full(shape, np.nan, dtype or self.profile.dtype), written=True)

    def integers(self, values, tame=False):
        """Metadata, on either side and of any type that holds it. In a wild case it is spoilt, unless it is `tame`."""
        values = np.array(values, np.int64)
        if self.wild and not tame:
            dtype = self.pick(np.int32, np.int64)
            nonsense = np.where(self.rng.random(values.shape) < 0.6, self.rng.choice(_WILD, values.shape), values[::-1])
            spoilt = self.rng.random(values.shape) < self.pick(0, 0.1, 0.5, 1)
            return self.data(np.where(spoilt, nonsense, values).astype(dtype))
        if self.chance(0.15):
            return values
        narrow = values.astype(self.pick(np.int32, np.int32, np.int32, np.int64, np.int16, np.uint32))
        return self.data(narrow if np.array_equal(narrow, values) else values)

    def reals(self, values):
        values = np.array(values, np.float32)
        if self.wild:
            nonsense = self.rng.choice(np.float32([np.nan, np.inf, -np.inf, -1, 0, 1e-44, 1, 2, 3e38]), values.shape)
            return self.data(np.where(self.rng.random(values.shape) < 0.4, nonsense, values))
        return values if self.chance(0.3) else self.data(values)

    def pages(self, lengths, prefixes=None):
        """A cache of sequences on shuffled pages, its table, and each one's slots.

        `prefixes` are as `prefix_groups`, in rows: a sequence's leader, and the tokens that it shares with that.
        """
        size, batch = self.page_size, np.arange(len(lengths))
        leaders, shared = (batch, 0) if prefixes is None else prefixes.T
        counts = -(-np.array(lengths) // size)
        borrowed = np.where((leaders >= 0) & (leaders != batch), shared // size, 0)
        order = self.rng.permutation((counts - borrowed).sum() + self.pick(1, 3))
        table = self.rng.choice([-1, -(2**31), 2**31 - 1, len(order)], (len(counts), max(counts) + self.pick(0, 1, 40)))
        for row, own in zip(batch, np.split(order, np.cumsum(counts - borrowed)), strict=False):
            table[row, borrowed[row] : counts[row]] = own
        for row, count in enumerate(borrowed):
            table[row, :count] = table[leaders[row], :count]
        live = [(table[row, : counts[row], None] * size + np.arange(size)).ravel()[: lengths[row]] for row in batch]
        return Cache(self, len(order), size, np.unique(np.concatenate(live))), table, live

    def filled(self, pages, page_size):
        """A cache to write to, with a random row in every slot."""
        return Cache(self, pages, page_size, np.arange(pages * page_size), written=True)

    def target(self, tokens, page_size=None):
        """Such a cache, and a slot or padding for each token."""
        page_size = page_size or self.page_size
        cache = self.filled(tokens // page_size + 2, page_size)
        slots = self.rng.permutation(cache.size)[:tokens]
        return cache, np.where(self.rng.random(tokens) < 0.15, self.pick(-1, -(2**31)), slots)

    @functools.cached_property
    def page_size(self):
        return self.pick(64, 64, 64, 16, 32, 48, 128, 256, 1, 3, 8, 20)

    def call(self, function, *arguments, **keywords):
        """The results of the call under test, on the host. Nothing may change but what it is to write."""
        given = [*arguments, *keywords.values()]
        laid = [part for each in given for part in (each.parts if isinstance(each, Cache) else [each])]
        arena = Arena(list(dict.fromkeys(each for each in laid if isinstance(each, Laid))), self.on_gpu)
        refusals = (ValueError,) if self.wild and not self.on_gpu else ()  # the host checks what it is given
        with guarded_allocations() if self.on_gpu else contextlib.nullcontext(), contextlib.suppress(*refusals):
            results = _call(function, arguments, keywords, functools.cache(arena.given))
        arena.close()
        if self.wild:
            raise Survived
        return [None if each is None else to_host(each) for each in results]

    def both(self, function, *arguments, widen=False, **keywords):
        """Also the reference's results, on dense copies that are kept as `wanted`. `widen` makes floats float32."""

        def copy(laid):
            wider = widen and laid.values.dtype.name in FLOATS
            laid.wanted = np.array(laid.values, np.float32 if wider else None, order="C")
            return laid.wanted

        return self.call(function, *arguments, **keywords), _call(function, arguments, keywords, functools.cache(copy))

    def step(self, function, **arrays):
        """`both`, for a layer's step that has no public name. `function(ctx, **views)` lists the arrays it made.

        The first array must be data, not metadata. Such a step checks nothing on the host, so only its kernels get
        a wild case.
        """
        if self.wild and not self.on_gpu:
            raise Survived

        def call(**arrays):
            views = {name: view_of(each, name) for name, each in arrays.items()}
            with runtime.ExecContext({name: getattr(each, "latent", each) for name, each in views.items()}) as ctx:
                return tuple(map(ctx.result, function(ctx, **views) or ()))

        return self.both(call, **arrays)


def assert_rounded_alike(got, want, step=None, of_largest=STEP["float32"], least=2**-24):
    """Each value may be off by a `step` of its own, by default of its type, and by a share of its row's largest.

    `least` is allowed on top, for rows whose few values have cancelled. By default it is float16's smallest step.
    """
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    step, got, want = STEP[got.dtype.name] if step is None else step, got.astype(np.float64), want.astype(np.float64)
    allowed = step * np.abs(want) + of_largest * np.abs(want).max(-1, keepdims=True, initial=0) + least
    for index in map(tuple, np.argwhere(~(np.abs(got - want) <= allowed))[:1]):
        raise AssertionError(f"{got[index]} at {index} of {got.shape}, for {want[index]} +- {allowed[index]:.3g}")


def view_of(given, name):
    """Bytes stand for e4m3, which CuPy lacks."""
    if given is None or isinstance(given, PagedCache):
        return given and memory_of(given)
    if given.dtype == np.uint8:
        return replace(runtime.view(given, name), dtype=E4M3.name)
    return runtime.integers(given, name, given.ndim) if given.dtype.kind in "iu" else runtime.view(given, name)


def _call(function, arguments, keywords, place):
    def made(each):
        if isinstance(each, Cache):
            return each.over([place(part) for part in each.parts])
        return place(each) if isinstance(each, Laid) else each

    results = function(*map(made, arguments), **{name: made(each) for name, each in keywords.items()})
    return list(results) if isinstance(results, tuple) else [results]
