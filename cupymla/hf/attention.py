"""What takes the place of an attention module's `forward`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from .batch import Batch
from .weights import Binding, Contents, config_of


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Ties an output to what it was made of, so that `backward` fails, and does not leave attention out."""

    @staticmethod
    def forward(context: object, output: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        return output[0]

    @staticmethod
    def backward(context: object, *gradients: object) -> NoReturn:
        raise RuntimeError("a patched model's attention has no gradient: call cupymla.hf.unpatch(model) first")


class Attention:
    """It holds the module's contents and not the module, which would then be freed only by the garbage collector."""

    def __init__(self, module: torch.nn.Module, name: str, format: str | None) -> None:
        self._contents, self._config, self._name, self._format = Contents.of(module), module.config, name, format
        self.index: int = module.layer_idx
        self.replaced: Any = None
        """A `forward` of the module's own, such as accelerate gives it."""
        self.hands_on_selection = False
        self._binding: Binding | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_binding": None}  # a copy of the model has its own addresses

    def bind(self) -> Binding:
        """To the module's parameters as they are now."""
        if self._binding is None or self._binding.stale:
            self._binding = None
            self._binding = Binding(self._contents, self._name, config_of(self._config), self.index, self._format)
        return self._binding

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        hidden_states: torch.Tensor,
        *unused: object,
        cupymla_batch: Batch | None = None,
        position_embeddings: Any = None,
        position_ids: torch.Tensor | None = None,
        prev_topk_indices: torch.Tensor | None = None,
        **others: object,
    ) -> tuple[Any, ...]:
        if cupymla_batch is None or self._binding is None:
            raise RuntimeError(f"{self._name} is patched, and runs only within a call of its model, as model(...)")
        binding, x = self._binding, cupymla_batch.pack(hidden_states)
        layer, config = binding.layer, binding.config
        if x.dtype != binding.dtype and torch.is_autocast_enabled(x.device.type):
            x = x.to(binding.dtype)
        positions = position_ids if binding.query_grows else None
        cos_sin = position_embeddings if config.rotates else None
        cache, step, angles = cupymla_batch.for_layer(self.index, binding.dtype, cos_sin, positions)
        selection = prev_topk_indices if layer.needs_selection else None
        binding.refill()
        out, selection = layer(x, cache, step, selection, self.hands_on_selection, angles)
        if torch.is_grad_enabled():
            out = _WithoutGradient.apply([out], hidden_states, *binding.parameters.values())
        out = cupymla_batch.unpack(out)
        return (out, None, selection) if config.family.passes_selections else (out, None)
