"""What takes the place of an attention module's `forward`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..kvcache.steps import Step
from ..layers.attention import with_rows_of
from ..models.modules import Contents, config_of
from ..runtime import tickets
from .batch import Batch
from .pages import RowKind
from .static import StaticStep
from .weights import Binding, PatchOptions, Traits, fetched, offloaded


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Ties an output to what it was made of, so that `backward` fails, and does not leave attention out."""

    @staticmethod
    def forward(context: object, output: list[Tensor], *sources: Tensor) -> Tensor:
        return output[0]

    @staticmethod
    def backward(context: object, *gradients: object) -> NoReturn:
        raise RuntimeError("a patched model's attention has no gradient: call cupymla.hf.unpatch(model) first")


class Attention:
    """It holds the module's contents and not the module, which would then be freed only by the garbage collector."""

    traits: Traits
    """As of the last binding."""

    def __init__(self, module: torch.nn.Module, name: str, options: PatchOptions) -> None:
        self._contents, self._config, self._name, self.options = Contents.of(module), module.config, name, options
        self.index: int = module.layer_idx
        self.replaced: Any = None
        """A `forward` of the module's own, such as accelerate gives it."""
        self.hands_on_selection = False
        self.source: Attention | None = None
        """Whose rows it reads, if it has none."""
        self._binding: Binding | None = None
        self._ticket: Tensor | None = None
        with self._bound():
            pass

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_binding": None, "_ticket": None}  # a copy of the model has its own addresses

    def _new_binding(self) -> Binding:
        self._binding = self._ticket = None
        binding = Binding(self._contents, self._name, config_of(self._config).for_layer(self.index), self.options)
        self.traits = binding.traits
        return binding

    def bind(self) -> Binding | None:
        """To the module's parameters as they are now. None if some are offloaded, and so bound for each call."""
        if self._binding is None or self._binding.weights.stale:
            self._binding = self._ticket = None
            if not offloaded(self._contents):
                self._binding = self._new_binding()
                self._ticket = tickets.issue(self, self.traits.rows.device)  # so no graph of an earlier one is replayed
        return self._binding

    @contextlib.contextmanager
    def _bound(self) -> Iterator[Binding]:
        if binding := self._binding or self.bind():
            yield binding
        else:
            with fetched(offloaded(self._contents)):
                yield self._new_binding()

    def __call__(
        self,
        hidden_states: Tensor,
        *unused: object,
        cupymla_batch: Batch | StaticStep | None = None,
        position_embeddings: Any = None,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        **others: object,
    ) -> tuple[Any, ...]:
        if cupymla_batch is None:
            raise RuntimeError(f"{self._name} is patched, and runs only within a call of its model, as model(...)")
        traits = self.traits
        if hidden_states.dtype != traits.dtype and torch.is_autocast_enabled(hidden_states.device.type):
            hidden_states = hidden_states.to(traits.dtype)
        given = (
            hidden_states,
            position_embeddings if traits.rotates else None,
            position_ids if traits.reads_positions else None,
            prev_topk_indices if traits.needs_selection else None,
        )
        if isinstance(cupymla_batch, StaticStep):
            out, selection = self._traced(cupymla_batch, *given)
        else:
            out, selection = self._eager(cupymla_batch, *given)
        return (out, None, selection) if traits.returns_selection else (out, None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eager(self, batch: Batch, x: Tensor, embeddings: Any, positions: Any, selection: Any) -> tuple[Tensor, Any]:
        rows = self.traits.rows
        with self._bound() as binding:
            if binding.traits.rows != rows:
                raise RuntimeError(f"{self._name} was offloaded and has changed its device or dtype: patch it again")
            cache, step, angles = batch.for_layer(self.index, self.traits.dtype, embeddings, positions)
            cache = with_rows_of(batch.caches[self.source.index], cache) if self.source else cache
            options = self.options.of_layers._replace(absorbs=batch.absorbs)
            binding.weights.refill()
            out, selection = binding.layer(
                batch.pack(x), cache, step, selection, self.hands_on_selection, angles, options
            )
            if torch.is_grad_enabled():
                out = _WithoutGradient.apply([out], x, *binding.weights.parameters)
        return batch.unpack(out), selection

    @property
    def can_be_traced(self) -> bool:
        return self._ticket is not None

    def _traced(
        self, step: StaticStep, x: Tensor, embeddings: Any, positions: Any, selection: Any
    ) -> tuple[Tensor, Any]:
        """The compiler is shown the weights and LoRA's switches, so that it notices when they change."""
        weights = [
            each for module in self._contents.modules() for each in module._parameters.values() if each is not None
        ]
        picks = min(self.traits.top_k, step.capacity) + self.traits.tail if self.hands_on_selection else 0
        memory, kind, tokens = step.for_layer(self.index, x, embeddings, positions)
        memory = [*memory, *step.store.memory[self.source.index]] if self.source else memory
        out, chosen = _attend(
            x[:, 0], picks, self._ticket, weights, str(self._contents.switches()), memory, kind, *tokens, selection
        )
        return out[:, None], chosen if picks else selection


@torch.library.custom_op("cupymla_hf::attend", mutates_args=("memory",))  # type: ignore[untyped-decorator]
def _attend(
    x: Tensor, picks: int, ticket: Tensor, weights: list[Tensor], switches: str, memory: list[Tensor], kind: str,
    block_table: Tensor, seq_lens: Tensor, cu_q_lens: Tensor, slots: Tensor, positions: Tensor, cos: Tensor | None,
    sin: Tensor | None, selection: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One new token for each sequence: the output, and the `picks` slots that the indexer chose, or none."""
    attention: Attention = tickets.holder(ticket)
    if not (binding := attention.bind()) or repr(rows := binding.traits.rows) != kind or not isinstance(rows, RowKind):
        raise ValueError("past_key_values: expected a cache of this model's layers, device, dtype and format")
    own, step = len(rows.parts), Step(block_table, seq_lens, cu_q_lens, slots, positions, None)
    cache = rows.cache(memory[:own])
    if attention.source and isinstance(shared := attention.source.traits.rows, RowKind):
        cache = with_rows_of(shared.cache(memory[own:]), cache)
    binding.weights.refill()
    options = attention.options.of_layers._replace(absorbs=True)
    out, chosen = binding.layer(x, cache, step, selection, bool(picks), (cos, sin), options)
    return out, chosen if picks else x.new_empty(len(x), 0, dtype=torch.int32)


@_attend.register_fake  # type: ignore[untyped-decorator]
def _(x: Tensor, picks: int, *others: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], picks, dtype=torch.int32)
