"""Patches a model's attention modules, and prepares each call of the stack of layers that holds them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.masking_utils import create_recurrent_attention_mask

from ..kvcache.cache import PagedCache
from ..kvcache.steps import Step
from ..models.assembly import compressed_rope
from ..models.modules import config_of, is_attention
from . import continuous
from .attention import Attention
from .batch import Batch, PaddedBatch, packed_lengths, read_mask
from .cache import Store, static_store, store_of
from .pages import Kind
from .static import StaticStep, StaticStore
from .versions import check_attention, decoder_arguments
from .weights import PatchOptions

_PREPARED_MASK = torch.empty((0, 0, 0, 0), dtype=torch.bool, device="cpu")
"""transformers takes four axes for a finished mask, and so builds none of [queries, keys] itself."""
_NO_MASKS = dict.fromkeys(("full_attention", "sliding_attention", "deepseek_sparse_attention", "indexed_attention"))
"""The same for the hybrid and the sparse families, which take finished masks by type of layer."""


def attention_modules(decoder: torch.nn.Module) -> dict[str, torch.nn.Module]:
    layers = decoder._modules.get("layers")
    named = () if layers is None else layers.named_modules(prefix="layers")
    return {name: module for name, module in named if is_attention(module)}


def _check_frequencies(decoder: PreTrainedModel, attention: Any) -> None:
    """A layer that compresses makes its own angles from the config. The model's may have been rounded to 16 bits."""
    own = torch.from_numpy(compressed_rope(config_of(decoder.config).for_layer(attention.layer_idx)).frequencies[0])
    for each in (decoder.rotary_emb, *attention.modules()):
        theirs = each._buffers.get(f"{attention.rope_layer_type}_inv_freq")
        if theirs is None or theirs.is_meta:
            continue
        if theirs.shape != own.shape or not torch.allclose(theirs.float().cpu(), own, rtol=2**-8, atol=2**-24):
            raise ValueError(
                "model: expected the RoPE frequencies that its config gives, got others. Change the config"
            )


class Patch:
    """Of one stack of layers. Making it checks the model and changes nothing."""

    def __init__(self, decoder: PreTrainedModel, options: PatchOptions) -> None:
        self._compresses = config_of(decoder.config).family.compresses
        modules = attention_modules(decoder)
        self._argument_names = decoder_arguments(decoder)
        for module in modules.values():
            check_attention(module)
            if self._compresses:
                _check_frequencies(decoder, module)
        self._attentions = {name: Attention(module, name, options) for name, module in modules.items()}
        takes_selection = [each.traits.needs_selection for each in self._attentions.values()]
        for each, wanted in zip(self._attentions.values(), takes_selection[1:], strict=False):
            each.hands_on_selection = wanted
        by_index = {each.index: each for each in self._attentions.values()}
        for each in by_index.values():
            each.source = None if each.traits.cache_source is None else by_index[each.traits.cache_source]
        self._first = next(iter(self._attentions.values()))
        kinds = set(getattr(decoder.config, "layer_types", None) or ())
        self._is_hybrid = "linear_attention" in kinds
        self._masks_by_type = any("indexer" in vars(each) or "indexer" in each._modules for each in modules.values())
        self._masks_by_type |= self._compresses
        self._drops_out = any(getattr(module, "attention_dropout", 0) for module in modules.values())

    def apply(self, decoder: PreTrainedModel) -> None:
        for name, attention in self._attentions.items():
            module = decoder.get_submodule(name)
            attention.replaced, module.forward = vars(module).get("forward"), attention
        self._hooks = (
            decoder.register_forward_pre_hook(self.before, with_kwargs=True),
            decoder.register_forward_hook(self.after, with_kwargs=True, prepend=True),
        )

    def undo(self, decoder: PreTrainedModel) -> None:
        for module in attention_modules(decoder).values():
            if isinstance(attention := vars(module).get("forward"), Attention):
                del module.forward
                if attention.replaced:
                    module.forward = attention.replaced
            elif isinstance(attention := vars(module).get("_old_forward"), Attention):  # accelerate came after us
                module._old_forward = attention.replaced or type(module).forward.__get__(module)
        for hook in self._hooks:
            hook.remove()

    def kinds(self, layers: int | None = None) -> dict[int, Kind]:
        """Of the attention modules below that index, as their weights are now."""
        running = [each for each in self._attentions.values() if layers is None or each.index < layers]
        for each in running:
            each.bind()
        return {each.index: each.traits.rows for each in running}

    def _refuse(self, decoder: PreTrainedModel, given: dict[str, Any]) -> None:
        """What cannot work."""
        if decoder.training and (torch.is_grad_enabled() or self._drops_out):
            raise RuntimeError("a patched model cannot be trained: call model.eval(), or cupymla.hf.unpatch(model)")
        if _setting(decoder, given, "output_attentions"):
            raise ValueError("output_attentions: expected False, since a patched model never forms them, got True")
        if _setting(decoder, given, "is_causal") is False:
            raise ValueError("is_causal: expected True, since a patched model's attention is causal, got False")
        if given.get("cu_seq_lens_q") is not None and "write_index" not in given:
            raise ValueError("cu_seq_lens_q: expected None; pack sequences by position_ids, with use_cache=False")

    def _cache_name(self, given: dict[str, Any]) -> str:
        """A model that calls it `cache` still takes `past_key_values`, unless it is given both."""
        is_new = "cache" in self._argument_names and ("cache" in given or "past_key_values" not in given)
        return "cache" if is_new else "past_key_values"

    def before(self, decoder: PreTrainedModel, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = dict(zip(self._argument_names, arguments, strict=False)) | keywords
        self._refuse(decoder, given)
        inputs = [given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None]
        if len(inputs) != 1:
            return None  # which the model refuses itself
        if (store := self._traceable_store(given, inputs[0])) is not None:
            given["cupymla_batch"], recurrent = StaticStep.of(store, given.get("attention_mask")), None
        else:
            given, recurrent = self._prepare(decoder, given, inputs[0])
        if "cupymla_batch" not in given:
            return None
        given["attention_mask"] = dict(_NO_MASKS) if self._masks_by_type else _PREPARED_MASK
        if self._is_hybrid:
            given["attention_mask"] = _NO_MASKS | {"linear_attention": recurrent}
        return (), given

    def _traceable_store(self, given: dict[str, Any], tokens: torch.Tensor) -> StaticStore | None:
        """If the compiler is tracing a step that adds one token to each sequence of a static cache."""
        if not torch.compiler.is_compiling() or not all(each.can_be_traced for each in self._attentions.values()):
            return None
        store, mask = static_store(given.get(self._cache_name(given)), self._first.index), given.get("attention_mask")
        if store is None or tokens.shape[:2] != (len(store.cached), 1) or "step" in given:
            return None
        is_plain = isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape[0] == tokens.shape[0]
        return store if mask is None or is_plain else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare(self, decoder: PreTrainedModel, given: dict[str, Any], tokens: torch.Tensor) -> tuple[Any, Any]:
        """The call's keywords with its batch, and the mask of a hybrid model's other layers."""
        name, recurrent = self._cache_name(given), None
        if not (kinds := self.kinds(decoder.config.num_hidden_layers)):  # which drafting by an early exit lowers
            return given, None
        if "step" in given or "caches" in given:
            batch = self._on_step(given, name, tokens, list(kinds))
        elif "write_index" in given:
            batch = continuous.batch_of(given, kinds)
        else:
            if continuous.is_probe(given.get(name)):
                continuous.answer_probe(given[name], kinds, self._first.traits.dtype)
                given |= {name: None, "use_cache": False}
            batch, recurrent = self._on_rows(decoder, given, name, tokens, kinds)
        return given | {"cupymla_batch": batch}, recurrent

    def _on_rows(
        self,
        decoder: PreTrainedModel,
        given: dict[str, Any],
        name: str,
        tokens: torch.Tensor,
        kinds: dict[int, Kind],
    ) -> tuple[Batch, Any]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "this call cannot be captured in a CUDA graph: compile on a static cache, or pass a step"
            )
        (rows, count), mask, cache = tokens.shape[:2], given.get("attention_mask"), given.get(name)
        if cache is None and _setting(decoder, given, "use_cache"):
            cache = given[name] = DynamicCache(config=decoder.config)
        store = Store(kinds) if cache is None else store_of(cache, kinds, rows)
        lengths, positions, columns = None, given.get("position_ids"), store.columns + count
        if isinstance(store, StaticStore):
            store.check_room(columns)
        if mask is None and positions is not None and count > 1:
            if cache is None:
                lengths = packed_lengths(positions, rows)
            elif "flash" in str(decoder.config._attn_implementation) and len(packed_lengths(positions, rows)) > rows:
                raise ValueError("use_cache: expected False for sequences that position_ids packs into a row, got True")
        batch = PaddedBatch(store, read_mask(mask, rows, columns), lengths)
        batch.ignores_positions = self._compresses and positions is None
        if mask is None or not self._is_hybrid:
            return batch, None
        return batch, create_recurrent_attention_mask(decoder.config, tokens, mask[:, :columns], cache)

    def _on_step(self, given: dict[str, Any], name: str, tokens: torch.Tensor, indices: Sequence[int]) -> Batch:
        step, caches = given.pop("step", None), given.pop("caches", None)
        if not isinstance(step, Step):
            raise TypeError(f"step: expected the Step from BlockManager.advance, got {type(step).__name__}")
        if not isinstance(caches, Sequence) or not all(isinstance(each, PagedCache) for each in caches):
            raise TypeError(f"caches: expected a list of PagedCaches, as from hf.new_caches, got {caches!r}")
        if len(caches) != len(self._attentions):
            raise ValueError(f"caches: expected {len(self._attentions)}, one for each MLA layer, got {len(caches)}")
        if self._is_hybrid:
            raise ValueError("step: expected None for a model with recurrent layers, which would mix the sequences")
        for each in (name, "attention_mask"):
            if given.get(each) is not None:
                raise ValueError(f"{each}: expected None beside a step, got a {type(given[each]).__name__}")
        if tokens.shape[:2] != (1, len(step.slots)):
            raise ValueError(
                f"input_ids: expected the step's tokens as (1, {len(step.slots)}), got {tuple(tokens.shape)}"
            )
        if given.get("position_ids") is None:
            given["position_ids"] = torch.as_tensor(step.positions, device=tokens.device)[None]
        given["use_cache"] = False
        return Batch(dict(zip(indices, caches, strict=False)), {each.device: step for each in caches})

    def after(self, decoder: PreTrainedModel, arguments: object, keywords: dict[str, Any], output: object) -> None:
        if isinstance(batch := keywords.get("cupymla_batch"), StaticStep):
            batch.finish()
        elif batch is not None:
            _finish(batch)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _finish(batch: Batch) -> None:
    batch.finish()


def _setting(decoder: PreTrainedModel, given: dict[str, Any], name: str) -> Any:
    return getattr(decoder.config, name, None) if given.get(name) is None else given[name]
