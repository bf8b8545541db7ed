"""A cache whose memory the compiler sees, so that it keeps reads and writes in order."""

from __future__ import annotations

import weakref
from typing import Any, cast

import torch
from torch import Tensor

from .. import runtime
from ..kvcache import borrowed
from ..kvcache import cache as plain
from ..runtime import Array, tickets
from ..specs import checks
from ..specs.formats import format_named
from .operators import metadata, operator, require_tensors


class PagedCache(plain.PagedCache):
    """A `cupymla.PagedCache` in torch tensors, whose `write` is an operator. Make it outside compiled code."""

    _memory: list[Tensor]
    _layout: borrowed.Layout
    _ticket: Tensor

    def __init__(self, num_pages: int, page_size: int, *, device: Any = None, **settings: Any) -> None:
        shape = checks.count(num_pages, "num_pages", 1), checks.count(page_size, "page_size", 1)
        width, settings = borrowed.row_bytes(**settings)
        page_bytes, place = format_named(settings["format"]).page_bytes(shape[1], width), runtime.parse_device(device)
        pages = torch.zeros(shape[0], page_bytes, dtype=torch.uint8, device=runtime.place_name(place))
        rows = pages.as_strided((*shape, width), (page_bytes, width, 1))
        if rows.is_cuda:
            torch.cuda.current_stream(rows.device).synchronize()  # the first write may come on any stream
        vars(self).update(vars(plain.PagedCache.from_rows(rows, **settings)))
        self._show()

    @classmethod
    def from_rows(cls, rows: Any, **settings: Any) -> PagedCache:  # type: ignore[override]
        require_tensors(rows=rows)
        return cast(PagedCache, super().from_rows(rows, **settings))._show()

    @classmethod
    def from_parts(cls, latent: Any, rope: Any, scales: Any = None, **settings: Any) -> PagedCache:  # type: ignore[override]
        require_tensors(latent=latent, rope=rope, scales=scales)
        return cast(PagedCache, super().from_parts(latent, rope, scales, **settings))._show()

    def write(self, latent: Any, rope: Any, slots: Any) -> None:
        require_tensors(latent=latent, rope=rope)
        _write(latent, rope, *shown(self), *metadata(slots=slots))

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name not in ("_memory", "_layout", "_ticket")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._show()

    def _show(self) -> PagedCache:
        memory: dict[Tensor, int] = {}

        def locate(part: Array) -> tuple[int, int]:
            whole = _whole(part.owner)
            return memory.setdefault(whole, len(memory)), part.ptr - whole.data_ptr()

        self._layout = borrowed.Layout.of(self, locate)
        self._memory, self._ticket = list(memory), tickets.issue(self, self.device)
        return self


_wholes: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()


def _whole(view: Tensor) -> Tensor:
    """All of a tensor's storage: one tensor for all its views, and the caller's own if it can be found.

    Given several views of one storage that are written to, the compiler fixes their offsets in its code without
    a guard, so the same code would write a second layer's rows into the first layer's pages.
    """
    storage = view.untyped_storage()
    place = view.device, storage.data_ptr(), storage.nbytes()
    if (whole := _wholes.get(place)) is None:
        whole = view if view._base is None else view._base
        if not (whole.is_contiguous() and whole.nbytes == storage.nbytes()):
            dtype = torch.uint8 if storage.nbytes() % view.itemsize else view.dtype
            whole = torch.empty(0, dtype=dtype, device=view.device).set_(storage)
        torch._dynamo.mark_static_address(whole, guard=False)  # or the compiler's CUDA graphs would work on a copy
        _wholes[place] = whole
    return whole


def shown(cache: object, name: str = "cache") -> tuple[list[Tensor], Tensor]:
    """A cache as two arguments of an operator, which `joined` takes."""
    if not isinstance(cache, PagedCache):
        kind = "a cupymla.PagedCache" if isinstance(cache, plain.PagedCache) else type(cache).__name__
        raise TypeError(f"{name}: expected a torch_ops.PagedCache, got {kind}")
    return cache._memory, cache._ticket


def joined(memory: list[Tensor], cache: Tensor) -> plain.PagedCache:
    """The cache in `memory`, which may be the compiler's copy."""
    first, addresses = runtime.view(memory[0], "cache"), tuple([each.data_ptr() for each in memory])
    original = tickets.holder(cache)
    if lease := plain.pool_of(original).latent.lease:
        lease.lend(first.library.stream(first.device), first.library)
    return borrowed.cache_at(original._layout, addresses, first.device, first.library)


@operator(lambda *_: None, mutates=("memory",))
def _write(latent: Tensor, rope: Tensor | None, memory: list[Tensor], cache: Tensor, slots: Tensor) -> None:
    joined(memory, cache).write(latent, rope, slots)
