"""Patches a model's attention modules, and prepares each call of the stack of layers that holds them."""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.masking_utils import create_recurrent_attention_mask

from .attention import Attention
from .batch import Batch, packed_lengths, read_mask
from .cache import Store, store_of
from .versions import check_attention, decoder_arguments
from .weights import config_of

_PREPARED_MASK = torch.empty((0, 0, 0, 0), dtype=torch.bool, device="cpu")
"""transformers takes four axes for a finished mask, and so builds none of [queries, keys] itself."""
_NO_MASKS = dict.fromkeys(("full_attention", "deepseek_sparse_attention", "indexed_attention"))
"""The same for the hybrid and the sparse families, which take finished masks by type of layer."""


def attention_modules(decoder: torch.nn.Module) -> dict[str, torch.nn.Module]:
    layers = decoder._modules.get("layers")
    named = () if layers is None else layers.named_modules(prefix="layers")
    return {name: module for name, module in named if "kv_a_proj_with_mqa" in module._modules}


class Patch:
    """Of one stack of layers. Making it checks the model and changes nothing."""

    def __init__(self, decoder: PreTrainedModel, format: str | None) -> None:
        config_of(decoder.config)
        modules = attention_modules(decoder)
        self._argument_names = decoder_arguments(decoder)
        for module in modules.values():
            check_attention(module)
        self._attentions = {name: Attention(module, name, format) for name, module in modules.items()}
        takes_selection = [each.bind().layer.needs_selection for each in self._attentions.values()]
        for each, wanted in zip(self._attentions.values(), takes_selection[1:], strict=False):
            each.hands_on_selection = wanted
        self._is_sparse = any("indexer" in module._modules for module in modules.values())
        self._is_hybrid = "linear_attention" in (getattr(decoder.config, "layer_types", None) or ())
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

    def _refuse(self, decoder: PreTrainedModel, given: dict[str, Any]) -> None:
        """What cannot work."""
        if decoder.training and (torch.is_grad_enabled() or self._drops_out):
            raise RuntimeError("a patched model cannot be trained: call model.eval(), or cupymla.hf.unpatch(model)")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a patched model cannot be captured in a CUDA graph: the host hands out its pages")
        if _setting(decoder, given, "output_attentions"):
            raise ValueError("output_attentions: expected False, since a patched model never forms them, got True")
        if _setting(decoder, given, "is_causal") is False:
            raise ValueError("is_causal: expected True, since a patched model's attention is causal, got False")
        if given.get("cu_seq_lens_q") is not None:
            raise ValueError("cu_seq_lens_q: expected None; pack sequences by position_ids, with use_cache=False")

    def _cache_name(self, given: dict[str, Any]) -> str:
        """A model that calls it `cache` still takes `past_key_values`, unless it is given both."""
        is_new = "cache" in self._argument_names and ("cache" in given or "past_key_values" not in given)
        return "cache" if is_new else "past_key_values"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, decoder: PreTrainedModel, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = dict(zip(self._argument_names, arguments, strict=False)) | keywords
        self._refuse(decoder, given)
        inputs = [given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None]
        if len(inputs) != 1:
            return None  # which the model refuses itself
        name = self._cache_name(given)
        (rows, count), mask, cache = inputs[0].shape[:2], given.get("attention_mask"), given.get(name)
        if cache is None and _setting(decoder, given, "use_cache"):
            cache = given[name] = DynamicCache(config=decoder.config)

        running = decoder.config.num_hidden_layers  # which drafting by an early exit lowers
        kinds = {each.index: each.bind().rows for each in self._attentions.values() if each.index < running}
        if not kinds:
            return None
        store = Store(kinds) if cache is None else store_of(cache, kinds)
        lengths, positions = None, given.get("position_ids")
        if mask is None and positions is not None and count > 1:
            if cache is None:
                lengths = packed_lengths(positions, rows)
            elif "flash" in str(decoder.config._attn_implementation) and len(packed_lengths(positions, rows)) > rows:
                raise ValueError("use_cache: expected False for sequences that position_ids packs into a row, got True")
        given["cupymla_batch"] = Batch(store, read_mask(mask, rows, store.columns + count), lengths)
        given["attention_mask"] = dict(_NO_MASKS) if self._is_sparse else _PREPARED_MASK
        if self._is_hybrid:
            recurrent = create_recurrent_attention_mask(decoder.config, inputs[0], mask, cache)
            given["attention_mask"] = _NO_MASKS | {"linear_attention": recurrent}
        return (), given

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, decoder: PreTrainedModel, arguments: object, keywords: dict[str, Any], output: object) -> None:
        if batch := keywords.get("cupymla_batch"):
            batch.finish()


def _setting(decoder: PreTrainedModel, given: dict[str, Any], name: str) -> Any:
    return getattr(decoder.config, name, None) if given.get(name) is None else given[name]
