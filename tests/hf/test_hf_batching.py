"""Continuous batching: transformers' own, and on a `Step`."""

import copy

import pytest

from cupymla import BlockManager, hf
from tests.checkpoints import MODELS, NEWER_MODELS, SPARSE_MODELS, whole
from tests.hf.test_hf import ATOL, device, one_thread, pair, prompts, torch, transformers  # noqa: F401
from tests.support import assert_close

# ruff: noqa: F811
NEW_TOKENS = 9


def requests():
    """The fourth starts as the first does, and comes after it."""
    ids = [prompts("cpu", length, seed=length)["input_ids"][0].tolist() for length in (150, 1, 37, 20, 70)]
    return [*ids[:3], ids[0][:100] + ids[3], ids[4]]


def batching(**settings):
    kind = transformers.ContinuousBatchingConfig
    size = "page_size" if "page_size" in kind.__dataclass_fields__ else "block_size"
    return kind(**{size: 16, "num_blocks": 64, "max_batch_tokens": 96, "max_requests_per_batch": 3} | settings)


def greedy(**settings):
    return transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1, do_sample=False, **settings)


def one_by_one(model):
    answers = (
        model.generate(torch.tensor([each], device=model.device), max_new_tokens=NEW_TOKENS) for each in requests()
    )
    return [each[0, -NEW_TOKENS:].tolist() for each in answers]


def generate_batch(model, **settings):
    results = model.generate_batch(requests(), greedy(), batching(**settings)).values()
    assert [each.error for each in results] == [None] * 5
    return [each.generated_tokens for each in results]


@pytest.mark.parametrize(
    "name", ["DeepSeek-V2-Lite", "DeepSeek-V3", "GLM-4.7-Flash", "LongCat-Flash", "Mistral Small 4"]
)
def test_generate_batch(device, name):
    """With chunked prompts, mixed steps and a shared prefix."""
    ours, theirs = pair(name, device)
    before = ours.config.to_dict(), ours.config._attn_implementation
    assert generate_batch(ours) == (want := one_by_one(theirs))
    assert (ours.config.to_dict(), ours.config._attn_implementation) == before
    assert one_by_one(ours) == want


def test_a_copy_of_the_model_and_a_quantised_cache(device):
    model = copy.deepcopy(hf.patch(whole("DeepSeek-V3", device), format="int8_grouped"))
    model.model.layers[1].self_attn.o_proj.weight.neg_()
    assert generate_batch(model) == one_by_one(model)


def test_requests_that_wait_for_memory(device):
    ours, theirs = pair("DeepSeek-V3", device)
    assert generate_batch(ours, num_blocks=13, max_requests_per_batch=5) == one_by_one(theirs)


@pytest.mark.gpu
def test_in_cuda_graphs():
    ours, theirs = pair("Youtu-LLM", "cuda")
    assert generate_batch(ours, use_cuda_graph=True) == one_by_one(theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_inputs_that_arrive_late(monkeypatch, graphs):
    """As on a busy GPU, transformers' last copy on the default stream is still to come when the step starts."""
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

    def late(inputs, *arguments, in_time=ContinuousBatchingIOs.get_model_kwargs, **keywords):
        given = in_time(inputs, *arguments, **keywords)
        ids = given["input_ids"].clone()
        given["input_ids"].zero_()
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)
        given["input_ids"].copy_(ids)
        return given

    monkeypatch.setattr(ContinuousBatchingIOs, "get_model_kwargs", late)
    ours, theirs = pair("DeepSeek-V3", "cuda")
    assert generate_batch(ours, use_cuda_graph=graphs, use_async_batching=False) == one_by_one(theirs)


def test_every_step_waits_for_its_inputs(monkeypatch):
    """The same wait without a GPU, so that a transformers which no longer leads to it is noticed."""
    from cupymla.hf.continuous import _WaitingRunner

    model, events = hf.patch(whole("DeepSeek-V3")), []
    model.register_forward_pre_hook(lambda _, __, given: events.append("write_index" in given), with_kwargs=True)

    def noted(runner, *arguments, waiting=_WaitingRunner.compute_batch):
        events.append("wait")
        waiting(runner, *arguments)

    monkeypatch.setattr(_WaitingRunner, "compute_batch", noted)
    generate_batch(model)
    steps = [each for each in events if each]
    assert steps and steps == ["wait", True] * (len(steps) // 2)


def test_padded_steps_and_block_tables(device):
    """transformers pads for graphs, and gives block tables where FlashAttention is installed."""
    (ours, theirs), seen = pair("DeepSeek-V3", device), []
    ours.register_forward_pre_hook(lambda _, arguments, given: seen.append(given), with_kwargs=True)
    manager = ours.init_continuous_batching(greedy(), batching(q_padding_interval_size=32, kv_padding_interval_size=64))
    manager.continuous_batching_config.max_blocks_per_request = 16
    manager.warmup()
    manager.batch_processor.model_runner.pad_inputs = True
    allocators = getattr(manager.batch_processor.cache, "cache_allocators", {}).values()
    takes_tables = all(each.supports_block_table for each in allocators)  # that of latents does not, from 5.25 on
    manager.start()
    try:
        names = manager.add_requests(requests(), max_new_tokens=NEW_TOKENS)
        results = {each.request_id: each.generated_tokens for each in (manager.get_result(timeout=60) for _ in names)}
    finally:
        manager.stop()
    assert [results[name] for name in names] == one_by_one(theirs)
    assert any(each.get("block_table") is not None for each in seen) == takes_tables


def test_models_that_transformers_cannot_batch():
    with pytest.raises(ValueError, match=r"continuous batching has no cache for \w+ layers: use a Step"):
        generate_batch(hf.patch(whole("GLM-5")))


@pytest.mark.parametrize(
    "name",
    [
        each
        for each in MODELS | SPARSE_MODELS | NEWER_MODELS
        if each not in ("Kimi Linear", "MiniCPM3", "Ling 3.0", "GLM-5.3-Flash")
    ],
)
def test_a_model_on_a_step(device, name):
    (ours, theirs), ids = pair(name, device), prompts(device, 90, 90, 90)["input_ids"]
    want, caches, lengths = theirs(ids).logits, hf.new_caches(ours, 20, 16), [0, 0, 0]
    manager = BlockManager(*caches)
    for counts in ({0: 80, 1: 3}, {1: 1, 0: 1}, {2: 70, 0: 4, 1: 1}, {2: 1, 1: 1}):
        spans = [(row, slice(lengths[row], lengths[row] + count)) for row, count in counts.items()]
        got = ours(torch.cat([ids[each] for each in spans])[None], step=manager.advance(counts), caches=caches)
        assert got.past_key_values is None
        assert_close(got.logits[0], torch.cat([want[each] for each in spans]), ATOL)
        lengths = [length + counts.get(row, 0) for row, length in enumerate(lengths)]


def test_steps_that_cannot_work():
    model, ids = hf.patch(whole("DeepSeek-V3")), prompts("cpu", 4)["input_ids"]
    step = BlockManager(*(caches := hf.new_caches(model, 2))).advance({0: 4})
    for message, changes in {
        "step: expected the Step": {"step": None},
        "caches: expected a list": {"caches": None},
        "caches: expected 2, one for each MLA layer, got 1": {"caches": caches[:1]},
        r"input_ids: expected the step's tokens as \(1, 4\)": {"input_ids": ids.T},
        "attention_mask: expected None beside a step": {"attention_mask": ids},
        "step: expected one from this cache's BlockManager": {
            "step": BlockManager(*hf.new_caches(model, 2)).advance({0: 4})
        },
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            model(**{"input_ids": ids, "step": step, "caches": caches} | changes)
    hybrid = hf.patch(whole("Kimi Linear"))
    with pytest.raises(ValueError, match="a model with recurrent layers"):
        hybrid(ids, step=step, caches=hf.new_caches(hybrid, 2))
    with pytest.raises(ValueError, match="model: expected a patched model"):
        hf.new_caches(whole("DeepSeek-V3"), 2)
