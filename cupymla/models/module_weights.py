"""A layer's arrays over an attention module's own parameters. Importing this imports torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from .. import runtime
from ..ops import internal
from ..runtime import Array, ExecContext
from ..specs import checks
from ..specs.projections import Blocks, LowRank, Projection
from . import inventory, lora
from .architectures import architecture_of
from .assembly import Extras
from .config import Config
from .modules import Contents, Part
from .quantisation import block_of
from .settings import Settings

_ABSORBED = "kv_b_proj"
_IN_THE_LAYERS_DTYPE = "o_proj.weight", "kv_a_layernorm.weight", "softmax_scaling.scale", "o_b_proj.weight"
"""Unless they are in fp8."""


def _check_tensor(tensor: torch.Tensor, name: str) -> None:
    if type(tensor) not in (torch.nn.Parameter, torch.Tensor):
        raise TypeError(f"{name}: expected a plain tensor, got a {type(tensor).__name__}")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name}: expected weights on a CPU or CUDA device, got them on {tensor.device}")


def _dequantise(projection: Projection, out: Array) -> None:
    with ExecContext({"out": out}) as ctx:
        internal.dequantise(ctx, projection, out)


def _join(adapters: Sequence[lora.Adapter], down: torch.Tensor, up: torch.Tensor) -> None:
    """Several adapters are one, of the sum of their ranks."""
    ranks = [each.down.weight.shape[0] for each in adapters]
    for each, its_down, its_up in zip(adapters, down.split(ranks), up.split(ranks, 1), strict=True):
        its_down.copy_(each.down.weight)
        its_up.copy_(each.up.weight * each.scale)


class ModuleWeights:
    """What `MLALayer.from_pretrained` would read of the module.

    What the kernels cannot read as it lies has a stand-in, which `refill` brings up to date.
    """

    def __init__(self, contents: Contents, prefix: str, config: Config) -> None:
        """The config is that of the module's layer."""
        contents.check(prefix, config)
        self._contents, self._fingerprint, self._prefix = contents, contents.fingerprint(), prefix
        self._refills: list[Callable[[], object]] = []
        present, scale_names = contents.tensors(), {}
        self._architecture = architecture_of(config)
        names = self._architecture.weight_names(config, present)
        for name in names.values():
            if name in present and present[name].dtype == torch.float8_e4m3fn:
                scale_names[name] = inventory.scale_name(name, present)
        inventory.check(config, prefix, present, [*names.values(), *scale_names.values()])
        self.parameters = [present[name] for name in names.values()]
        """Those that could have gradients."""
        for name in (*names.values(), *scale_names.values()):
            _check_tensor(present[name], prefix + name)
        plain = [name for name in _IN_THE_LAYERS_DTYPE if name in present and name not in scale_names]
        self._first = plain[0] if plain else "the config's dtype"
        self.device = (present[plain[0]] if plain else self.parameters[0]).device
        self.dtype = getattr(
            torch,
            checks.float_dtype(
                present[plain[0]].dtype if plain else config.get("dtype", str, "bfloat16"), prefix + self._first
            ),
        )
        self.k_scale = inventory.calibrated_scale(
            prefix, present, lambda name: present[name].detach().cpu().float().numpy()
        )

        self.tensors = {ours: self._weight(name, present[name], scale_names) for ours, name in names.items()}
        blocks, low_ranks, parts = {}, {}, {f"{part.name}.weight": part for part in contents.parts()}
        for ours, name in names.items():
            projection, part = ours.removesuffix(".weight"), parts.get(name)
            if part and (scale := scale_names.get(name)):
                blocks[projection] = self._blocks(part, scale, present[scale], config)
            if pair := part and part.wrapper is not None and self._pair(part):
                low_ranks[projection] = pair
        if _ABSORBED in blocks or _ABSORBED in low_ranks:
            self._absorb(present[f"{_ABSORBED}.weight"], blocks.pop(_ABSORBED, None), low_ranks.pop(_ABSORBED, None))
        adapters = {name: LowRank(*(runtime.view(each, name) for each in pair)) for name, pair in low_ranks.items()}
        self.extras = Extras(blocks, adapters, runtime.dtype_name(self.dtype))

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def _readable(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> Array:
        if tensor.device != self.device:
            raise ValueError(f"{self._prefix}{name}: expected it on {self.device}, got it on {tensor.device}")
        if dtype != tensor.dtype or (tensor.is_cuda and (tensor.data_ptr() % 16 or not tensor.is_contiguous())):
            self._refills.append(functools.partial((stand_in := self._new(*tensor.shape, dtype=dtype)).copy_, tensor))
            tensor = stand_in
        return runtime.view(tensor, name)

    def _weight(self, name: str, tensor: torch.Tensor, in_fp8: dict[str, str]) -> Array:
        if name in in_fp8:
            return self._readable(name, tensor, tensor.dtype)
        checks.float_dtype(tensor.dtype, self._prefix + name)
        if name in self._architecture.in_float32:
            return self._readable(name, tensor, torch.float32)
        is_converted = name in self._architecture.kept_wide or name.replace(".bias", ".weight") in in_fp8
        if "norm" not in name and not is_converted and tensor.dtype != self.dtype:
            raise ValueError(
                f"{self._prefix}{name}: expected {self.dtype} on {self.device}, as {self._first} is, "
                f"got {tensor.dtype} on {tensor.device}"
            )
        return self._readable(name, tensor, self.dtype if is_converted else tensor.dtype)

    def _blocks(self, part: Part, name: str, scales: torch.Tensor, config: Config) -> Blocks:
        own, shape = getattr(part.module, "block_size", None), tuple(part.module.weight.shape)
        declared = Settings({"weight_block_size": list(own)}) if own else config.section("quantization_config")
        rows, columns = block_of(shape, tuple(scales.shape), declared, self._prefix + name)
        scales = scales.detach().view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales.detach()
        grid = scales if scales.ndim == 2 else scales.view(-1, 1)
        return Blocks(self._readable(name, grid, torch.float32), rows, columns)

    def _pair(self, part: Part) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not (adapters := lora.adapters(part.wrapper)):
            return None
        self.parameters += (matrices := [each.weight for adapter in adapters for each in adapter[:2]])
        for each in matrices:
            _check_tensor(each, f"{self._prefix}{part.name}'s adapter")
        (outer, inner), rank = part.module.weight.shape, sum(len(each) for each in matrices[::2])
        pair = self._new(rank, inner), self._new(outer, rank)
        self._refills.append(functools.partial(_join, adapters, *pair))
        return pair

    def _absorb(self, stored: torch.Tensor, blocks: Blocks | None, pair: tuple[torch.Tensor, ...] | None) -> None:
        """Attention multiplies by each head of this matrix, so it must be one plain matrix."""
        name, plain = f"{_ABSORBED}.weight", self._new(*stored.shape)
        source, self.tensors[name] = Projection(self.tensors[name], blocks=blocks), runtime.view(plain, name)
        widen = functools.partial(_dequantise, source, self.tensors[name])
        self._refills.append(widen if blocks else functools.partial(plain.copy_, stored))
        if pair:
            self._refills.append(functools.partial(plain.addmm_, pair[1], pair[0]))

    @property
    def stale(self) -> bool:
        """Whether the module has changed in more than the values of its tensors."""
        return self._contents.fingerprint() != self._fingerprint

    def refill(self) -> None:
        if self._refills:
            with torch.inference_mode():
                for each in self._refills:
                    each()
