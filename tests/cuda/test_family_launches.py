"""The launchers of the optional parts, on the stand-in for the driver. No GPU is needed."""

import pytest

import cupymla
from tests.cuda import launches, test_replays
from tests.cuda.test_replays import assert_replays, launched
from tests.families import FAMILIES, HIDDEN, family_layer

gpu = test_replays.gpu
OWN_KERNELS = {
    "hy_v4": ["indexer", "gate_rows"],
    "axk2": ["norm_rows", "rope_rows", "norm_rows", "rope_rows", "cache_write", "indexer", "gate_rows"],
    "dots3_note": [
        "norm_rows",
        "rope_rows",
        *["norm_rows"] * 2,
        "rope_rows",
        "cache_write",
        "window_slots",
        "gate_rows",
    ],
    "mistral_large4": ["scale_rows", "norm_rows", "scale_rows", "indexer"],
    "glm5_next": ["norm_rows", "cache_write", "close_pools", "list_pools"],
}


@pytest.mark.parametrize("weights", [None, "fp8"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_step_launches_its_parts_and_is_replayed(gpu, name, weights):
    layer = family_layer(name, gpu.device, weights=weights)
    manager = cupymla.BlockManager(cache := layer.new_cache(50))

    def new_call():
        x, step = gpu.array("x", 7, HIDDEN), manager.advance({0: 4, 1: 3})
        return lambda: layer(x, cache, step, return_selection=True)

    assert_replays(gpu, new_call)
    optional = {kernel for each in OWN_KERNELS.values() for kernel in each}
    assert [each.kernel for each in launched(gpu, new_call())[1] if each.kernel in optional] == OWN_KERNELS[name]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_that_is_selected_whole_and_one_that_is_not(gpu, name):
    layer = family_layer(name, gpu.device, top_k=200)
    manager = cupymla.BlockManager(cache := layer.new_cache(50))
    for selects in (False, name != "dots3_note"):
        x, step = gpu.array("x", 150, HIDDEN), manager.advance({0: 150})
        out, made = launched(gpu, lambda: layer(x, cache, step))  # noqa: B023
        kernels = [each.kernel for each in made]
        assert out.shape == x.shape and ("top_k" in kernels) == selects
        assert ("gate_rows" in kernels) == ("gate_rows" in OWN_KERNELS[name])


def test_a_step_of_no_token_launches_nothing(gpu):
    for name in FAMILIES:
        layer = family_layer(name, gpu.device)
        step = cupymla.BlockManager(cache := layer.new_cache(2)).advance({0: 0})
        assert launched(gpu, lambda: layer(gpu.array("x", 0, HIDDEN), cache, step))[1] == []  # noqa: B023


def test_a_window_and_sinks_in_decode_and_prefill(gpu):
    cache = launches.new_cache(gpu)

    def new_call():
        given = *launches.queries(gpu, 6, 5), cache, *launches.metadata(gpu)
        keywords = launches.ragged(gpu, 6) | {"sinks": gpu.array("sinks", 5, dtype="f"), "window": 100, "scale": 0.5}
        return lambda: cupymla.decode(*given, **keywords)

    assert_replays(gpu, new_call)
    q, weights = gpu.array("q", 300, 5, 192), (gpu.array("w_uk", 5, 128, 512), gpu.array("w_uv", 5, 512, 128))
    given = q[..., :128], q[..., 128:], *weights, cache, [[*range(9)]], [500], [0, 300]
    sinks = gpu.array("sinks", 5, dtype="f")
    _, made = launched(gpu, lambda: cupymla.prefill(*given, scale=0.5, window=100, sinks=sinks))
    assert (made[1].kernel, made[1].settings["grid"], made[1].values["args.width"]) == ("window_slots", 300, 100)
    assert made[-1].kernel == "gate_rows"
