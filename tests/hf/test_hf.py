"""Patched transformers models against unpatched ones: every family in every mode."""

import copy
import itertools

import pytest

from tests.checkpoints import MODELS, NEWER_MODELS, ORIGINAL, SPARSE_MODELS, whole
from tests.support import assert_close, get, rms

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from cupymla.hf import patch  # noqa: E402

ATOL = 1e-3
"""Of float32 logits of unit size."""
COUNT_PADDING = "dots3", "GLM-5.3-Flash"
every_family = pytest.mark.parametrize("name", MODELS | SPARSE_MODELS | NEWER_MODELS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, gpu_or_skip):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return request.param


@pytest.fixture(autouse=True)
def one_thread():
    """On few cores, torch's idle threads and NumPy's keep each other from working."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def pair(name, device):
    return patch(whole(name, device)), whole(name, device)


def prompts(device, *lengths, left=True, seed=0):
    """Padded with 0, which is no other token."""
    ids = torch.randint(1, 16, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if left else mask).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generate(model, new=8, **settings):
    torch.manual_seed(3)
    return model.generate(max_new_tokens=new, return_dict_in_generate=True, output_logits=True, **settings)


def assert_same(got, want):
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_close(torch.stack(got.logits), torch.stack(want.logits), ATOL)


@every_family
def test_forward(device, name):
    ours, theirs = pair(name, device)
    ids = prompts(device, 80, 80)["input_ids"]
    want = theirs(ids).logits
    assert 0.5 < want.std() < 5
    without = ours(ids, use_cache=False)
    assert without.past_key_values is None
    assert_close(without.logits, want, ATOL)

    caches = None, None
    for part in ids.split([ORIGINAL - 2, 1, 1, 1, 3, 76 - ORIGINAL], 1):  # transformers numbers the positions itself
        got, want = (model(part, past_key_values=cache) for model, cache in zip((ours, theirs), caches, strict=True))
        assert_close(got.logits, want.logits, ATOL)
        caches = got.past_key_values, want.past_key_values
    assert caches[0].get_seq_length() == 80

    for left in (True, False):
        given = prompts(device, 70, 9, 1, left=left)
        shown = given["attention_mask"] > 0
        assert_close(ours(**given).logits[shown], theirs(**given).logits[shown], ATOL)


@every_family
def test_generate(device, name):
    """Left-padded, and across the length at which LongRoPE changes for the whole batch."""
    ours, theirs = pair(name, device)
    given = prompts(device, ORIGINAL - 4, 20, 3)
    for settings in ({"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}, {}):
        got, want = (generate(model, **given, **settings) for model in (ours, theirs))
        assert_same(got, want)

    # Its padding comes to lie in the middle, but for the families whose unpatched layers would count it.
    more = prompts(device, *([30] * 3 if name in COUNT_PADDING else [2, 70, 6]), seed=1)
    history = {
        "input_ids": want.sequences,
        "attention_mask": torch.nn.functional.pad(given["attention_mask"], (0, 8), value=1),
    }
    turn = {key: torch.cat([history[key], more[key]], 1) for key in more}
    assert_same(
        generate(ours, 4, **turn, past_key_values=got.past_key_values),
        generate(theirs, 4, **turn, past_key_values=want.past_key_values),
    )


@pytest.mark.parametrize("name", COUNT_PADDING)
def test_padding_in_the_middle_changes_nothing(device, name):
    (ours, theirs), ids = pair(name, device), prompts(device, 70)["input_ids"]
    mask = torch.ones_like(ids)
    mask[:, 41:52] = 0
    assert_close(
        ours(ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1).logits[mask > 0],
        theirs(ids[:, mask[0] > 0]).logits[0],
        ATOL,
    )


@every_family
def test_assisted_generation(device, name):
    ours, theirs = pair(name, device)
    given, assistants = prompts(device, 58), [whole(name, device) for _ in "12"]
    for each in assistants:  # whose every third draft is wrong
        signs = itertools.cycle([1, 1, -1])
        each.lm_head.register_forward_hook(lambda module, arguments, logits, signs=signs: logits * next(signs))
        each.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    if getattr(theirs, "_is_stateful", False):  # Kimi Linear, up to transformers 5.24
        for model, assistant in zip((ours, theirs), assistants, strict=True):
            with pytest.raises(ValueError, match="not supported with stateful models"):
                generate(model, **given, assistant_model=assistant)
        return
    widths = []
    ours.register_forward_hook(lambda module, arguments, output: widths.append(output.logits.shape[1]))
    got = generate(ours, 12, **given, assistant_model=patch(assistants[0]))
    drafts = {} if "shared caches" in name else {"assistant_model": assistants[1]}  # which theirs rolls back wrongly
    assert_same(got, generate(theirs, 12, **given, **drafts))
    assert len(widths) < 12 < sum(widths), "some drafts are accepted, and some rolled back"


@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_early_exit": 1},
        {"prefill_chunk_size": 16},
        {"num_beams": 2, "do_sample": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_to_generate(device, settings):
    assert_same(*(generate(model, **prompts(device, 60), **settings) for model in pair("DeepSeek-V3", device)))


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-5"])
def test_sequences_packed_by_their_positions(device, name):
    (ours, theirs), ids = pair(name, device), prompts(device, 40, 40)["input_ids"]
    positions = torch.tensor([[*range(30), *range(10)], [*range(5, 45)]], device=device)
    got = ours(ids, position_ids=positions, use_cache=False).logits
    for each in (slice(0, 1), slice(30)), (slice(0, 1), slice(30, 40)), slice(1, 2):
        assert_close(got[each], theirs(ids[each], position_ids=positions[each]).logits, ATOL)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-5"])
def test_the_cache_is_copied_repeated_cropped_masked_and_grown(device, name):
    def script(model):
        ids, cache = prompts(device, *[400] * 4)["input_ids"], transformers.DynamicCache(config=model.config)
        with torch.inference_mode():
            model(ids[:2, :70], past_key_values=cache)
        spare = copy.deepcopy(cache)
        cache.batch_repeat_interleave(3)
        cache.batch_select_indices(torch.tensor([5, 0, 1, 3], device=device))
        cache.crop(-3)
        yield model(ids[:, 67:330], past_key_values=cache).logits  # more than the spare pages hold
        mask = torch.ones_like(ids)
        mask[0, 325:330] = mask[1, 3:66] = mask[2, :330] = 0
        shown_first = mask[:, :330, None].argsort(dim=1, descending=True, stable=True)
        for streams in (getattr(layer, "compressed_states", {}) for layer in cache.layers):
            # From 5.26 on, transformers finds its indexer's keys by their rank among the shown, but drops none.
            streams.update({key: keys.take_along_dim(shown_first, 1) for key, keys in streams.items()})
        for end in (331, 332, 333):
            yield model(ids[:, end - 1 : end], mask[:, :end], past_key_values=cache).logits
        yield model(ids[:2, 70:72], past_key_values=spare).logits

    for got, want in zip(*map(script, pair(name, device)), strict=True):
        assert_close(got, want, ATOL)


@pytest.mark.parametrize(
    ("name", "dtype", "format", "allowed"),
    [
        ("DeepSeek-V2-Lite", "bfloat16", None, 2),
        ("Mistral Small 4", "bfloat16", None, 2),
        ("GLM-5", "bfloat16", None, 2),
        ("Hy4", "bfloat16", None, 2),
        ("GLM-5.3-Flash", "bfloat16", None, 2),
        ("dots3", "bfloat16", None, 2),
        ("DeepSeek-V3", "float16", None, 2),
        ("DeepSeek-V2-Lite", "bfloat16", "int8_grouped", 3),
    ],
)
def test_in_16_bits(device, name, dtype, format, allowed):
    """The error from float32, as a multiple of the unpatched model's own."""

    def logits(model):
        given = prompts(device, 90, 75)
        ids, mask, cache = *given.values(), transformers.DynamicCache(config=model.config)
        spans = [(0, 82), *((start, start + 1) for start in range(82, 90))]
        parts = [model(ids[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in spans]
        return get(torch.cat(parts, 1)[mask > 0])

    want, ours, theirs = logits(whole(name, device)), whole(name, device), whole(name, device)
    for model in (ours, theirs):
        for each in model.parameters():  # as from_pretrained does, which leaves the rotation's frequencies alone
            each.data = each.data.to(getattr(torch, dtype))
    assert rms(logits(patch(ours, format=format)) - want) <= allowed * rms(logits(theirs) - want)
