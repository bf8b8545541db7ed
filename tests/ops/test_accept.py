import contextlib

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer, accept, sample, softmax
from cupymla.reference import philox
from cupymla.reference import sampling as reference
from cupymla.runtime.toolkit import cupy
from tests import draws
from tests.ops.test_sampling import SETTINGS, by_name
from tests.support import assert_close, get

CHAIN, TREE = np.arange(-1, 4), np.array([-1, 0, 0, 0, 1, 1, 2, 4, 4, 7])


def on_host(accepted):
    return accepted._make(None if each is None else get(each) for each in accepted)


@pytest.mark.parametrize("parents", [CHAIN, TREE, CHAIN[:1]], ids=["chain", "tree", "no drafts"])
@pytest.mark.parametrize(
    ("vocabulary", "dtype", "draft_dtype"),
    [
        (1, "float32", None),
        (5, "float32", "float32"),
        (301, "float16", None),
        (9001, "bfloat16", "float32"),
        (129280, "float32", "bfloat16"),
    ],
)
def test_mixed_requests_follow_the_rule(place, rng, parents, vocabulary, dtype, draft_dtype):
    settings, is_tree = SETTINGS * (1 if vocabulary > 1000 else 8), parents is TREE
    batch, count = len(settings), len(parents)
    logits = (3 * rng.standard_normal((batch, count, vocabulary), np.float32)).astype(dtype)
    near = logits[:, parents[1:]].astype(np.float32)
    near += 0.7 * rng.standard_normal(near.shape, np.float32)
    weights = np.exp(near / np.maximum(by_name(settings)["temperature"], 0.4).astype(np.float32)[:, None, None])
    q = (weights / weights.sum(-1, keepdims=True)).astype(draft_dtype) if draft_dtype else None
    drafts = (weights.cumsum(-1) > rng.random((batch, count - 1, 1)) * weights.sum(-1, keepdims=True)).argmax(-1)
    candidates, uniforms = (
        np.pad(drafts if draft_dtype else near.argmax(-1), ((0, 0), (1, 0))),
        rng.random((batch, count)),
    )
    caps, prefixes, greedy = (
        rng.integers(1, count + 3, batch),
        rng.integers(999, size=batch),
        np.arange(batch) % 11 == 8,
    )

    given = {**by_name(settings), "uniforms": uniforms, "verify_lens": caps, "prefix_lens": prefixes.astype(np.int16)}
    given |= {"greedy": greedy, "draft_probs": q, "parents": np.tile(parents, (batch, 1)) if is_tree else None}
    given = {name: None if each is None else place.put(each) for name, each in given.items()}
    got, logprobs = accept(place.put(candidates), place.put(logits), return_logprobs=True, **given)
    got, logprobs, compared = on_host(got), get(logprobs), 0
    assert [str(each.dtype) for each in got[:5]] == ["int32", "int64", "int32", "int32", "int16"]
    assert_close(got.commit_lens, got.num_correct + 1)
    assert_close(got.seq_lens, prefixes + got.commit_lens)
    for b, setting in enumerate(settings):
        with contextlib.suppress(draws.TooClose):
            setting = (0,) if greedy[b] else setting
            targets = lambda node: draws.probabilities(logits[b, node], *setting)  # noqa: B023, E731
            path, last = draws.walk(
                targets, candidates[b], parents, None if q is None or not setting[0] else q[b], uniforms[b]
            )
            kept = path[: caps[b]]
            assert (got.num_correct[b], got.trimmed[b]) == (len(kept) - 1, len(path) - len(kept))
            assert got.bonus[b] in (last if kept == path else [candidates[b, path[len(kept)]]])
            assert got.path[b].tolist() == kept + [-1] * (count - len(kept)) if is_tree else got.path is None
            emitted = [*candidates[b, kept[1:]], got.bonus[b]]
            want = [
                draws.probabilities(logits[b, node], *(setting if setting[0] else ()))[t]
                for node, t in zip(kept, emitted, strict=True)
            ]
            assert_close(logprobs[b], np.pad(np.log(want), (0, count - len(kept))), 3e-5)
            compared += 1
    assert compared >= 0.7 * batch and (count == 1 or got.num_correct.any())


def test_seeds_stand_for_uniforms(place, rng):
    logits, candidates = place.put(rng.standard_normal((500, 4, 3), np.float32)), rng.integers(3, size=(500, 4))
    seeds, offsets = rng.integers(2**63, size=(2, 500, 1))
    uniforms = np.hstack([philox.uniforms(seeds, offsets, np.arange(3), 1), philox.uniforms(seeds, offsets, 0, 2)])
    want = accept(candidates, logits, uniforms=uniforms)
    order = rng.permutation(500)
    got = accept(candidates[order], logits[order].reshape(2000, 3), seeds=seeds[order], offsets=offsets[order])
    assert got.seq_lens is None and get(want.num_correct).any()
    for mine, right in zip(got[:4], want, strict=False):
        assert_close(mine, get(right)[order])


def speculate(place, parents, certain=False, cap=None, distinct=False, **filters):
    """The least p-value over positions and last tokens, of a model in which a token depends on the one before."""
    batch, vocabulary, rng = 20000, 5, np.random.default_rng(1)
    target, drafter = rng.standard_normal((2, vocabulary, vocabulary), np.float32)
    seeded, candidates, q = {"seeds": np.arange(batch), "offsets": 3}, np.zeros((batch, len(parents)), int), []
    for child, parent in enumerate(parents[1:], 1):
        logits = drafter[candidates[:, parent]]
        for sibling in np.flatnonzero(parents[:child] == parent) if certain or distinct else ():
            logits[np.arange(batch), candidates[:, sibling]] = -np.inf
        # Drafts use the seeds and offsets that acceptance gets; each has its own position.
        rows = place.put(np.repeat(logits[:, None], child, axis=1))
        candidates[:, child] = get(sample(rows, temperature=0 if certain else 1, **seeded))[:, -1]
        q.append(get(softmax(place.put(logits))))
    is_tree = (parents != np.arange(-1, len(parents) - 1)).any()
    given = {"draft_probs": None if certain else place.put(np.stack(q, 1)), "verify_lens": cap}
    given["parents"] = np.tile(parents, (batch, 1)) if is_tree else None
    got = on_host(accept(candidates, place.put(target[candidates]), **given, **seeded, **filters))

    emitted = np.pad(np.take_along_axis(candidates, got.path, 1) if is_tree else candidates, ((0, 0), (0, 1)))
    emitted[np.arange(batch), got.commit_lens] = got.bonus
    fits = []
    for position in range(1, len(parents) + 1):
        for before in range(vocabulary):
            tokens = emitted[(got.commit_lens >= position) & (emitted[:, position - 1] == before), position]
            if len(tokens) > 300:
                fits.append(draws.fit(tokens, draws.probabilities(target[before], **filters)))
    assert len(fits) > 2
    return min(fits) * len(fits)


@pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"certain": True},
        {"distinct": True},
        {"cap": 2},
        {"temperature": 1.5, "top_k": 4, "top_p": 0.85, "min_p": 0.1},
    ],
    ids=lambda how: "-".join(how),
)
def test_emitted_tokens_follow_the_target(place, parents, how):
    assert speculate(place, parents, **how) > 1e-3


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
def test_that_test_fails_without_the_residual(place, monkeypatch, parents):
    monkeypatch.setattr(reference, "residual", lambda p, q: p)
    assert speculate(place, parents) < 1e-20


def test_drafting_and_verifying_with_one_seed_is_unbiased(place):
    p, q, seeded = np.array([0.2, 0.5, 0.3]), np.array([0.6, 0.3, 0.1]), {"seeds": np.arange(30000), "offsets": 9}
    drafts = get(sample(place.put(np.tile(np.log(q), (30000, 1)), np.float32), **seeded))
    logits, draft_probs = (place.put(np.tile(each, (30000, n, 1)), np.float32) for each, n in ((np.log(p), 2), (q, 1)))
    got = on_host(accept(np.stack([drafts, drafts], 1), logits, draft_probs=draft_probs, **seeded))
    assert draws.fit(np.where(got.num_correct, drafts, got.bonus), p) > 1e-3


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("poison", [np.nan, 0.2])
def test_a_request_with_fewer_drafts_is_as_if_alone(place, rng, tree, poison):
    """Its padding's rows hold anything. Drafts from the target itself are all accepted, so the padding is reached."""
    counts, seeds = np.arange(40) % 4, np.arange(40)
    logits, parents = rng.standard_normal((40, 4, 5), np.float32), np.array([-1, 0, 0, 1] if tree else CHAIN[:4])
    candidates, q = rng.integers(5, size=(40, 4)), softmax(logits[:, parents[1:]])
    unused = np.arange(4) > counts[:, None]
    candidates[unused], logits[unused], q[unused[:, 1:]] = -1, poison, poison

    def run(rows, width):
        given = {"draft_probs": place.put(q[rows, : width - 1]), "seeds": seeds[rows], "return_logprobs": True}
        given["parents"] = np.tile(parents[:width], (len(rows), 1)) if tree else None
        got, logprobs = accept(candidates[rows, :width], place.put(logits[rows, :width]), **given)
        return np.column_stack([*map(get, got[:4]), get(logprobs)])

    together = run(np.arange(40), 4)
    assert_close(together[:, 0], np.array([0, 1, 1, 2])[counts] if tree else counts)
    for count in range(4):
        rows = np.flatnonzero(counts == count)
        assert_close(together[rows, : 5 + count], run(rows, count + 1))


def test_seeded_and_unseeded_requests_in_one_batch(place):
    logits, candidates = place.put(np.zeros((12, 2, 50000), np.float32)), [[0, 1]] * 12
    alone = get(accept(candidates, logits, seeds=np.arange(12)).bonus)
    first, second = (get(accept(candidates, logits, seeds=[0, 1, 2, 3] + [None] * 8).bonus) for _ in range(2))
    assert first[:4].tolist() == second[:4].tolist() == alone[:4].tolist()
    assert len({*first[4:], *second[4:]}) > 13


def test_drafts_that_cannot_be_accepted(place):
    logits = place.put(np.tile([-np.inf, 0], (5, 2, 1)), np.float32)
    candidates = place.put([[0, 0], [0, 2], [0, -1], [0, 2**32 + 1], [0, -(2**62)]])
    for q in (
        None,
        place.put(np.tile([1, 0], (5, 1, 1)), np.float32),
        place.put(np.tile([0, 1], (5, 1, 1)), np.float32),
    ):
        for temperature in (0, 1):
            got = accept(candidates, logits, draft_probs=q, temperature=temperature, uniforms=np.zeros((5, 2)))
            assert_close(got.num_correct, 0)
            assert_close(got.bonus, 1)


def test_a_broken_row_spoils_no_other(place):
    logits = np.full((2, 2, 300), -np.inf, np.float32)
    logits[0], logits[1, :, 7] = np.nan, 0
    got = on_host(
        accept([[1, 7]] * 2, place.put(logits), draft_probs=place.put(np.exp(logits[:, :1])), prefix_lens=[4, 5])
    )
    assert (got.num_correct.tolist(), got.bonus.tolist(), got.seq_lens.tolist()) == ([0, 1], [0, 7], [5, 7])


def test_a_long_chain_and_the_widest_tree(place):
    logits = place.put(np.tile(np.eye(200, dtype=np.float32)[1:101] * 99, (1, 1, 1)))
    assert get(accept([range(100)], logits).num_correct).tolist() == [99]
    got = on_host(
        accept([[0, *range(63, 0, -1)]], logits[:, :64] / 9, parents=[[-1] + [0] * 63], uniforms=np.full((1, 64), 0.5))
    )
    assert (got.path[0, :3].tolist(), got.bonus.tolist()) == ([0, 63, -1], [64])


@pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
def test_greedy_speculation_through_a_layer_gives_the_plain_greedy_tokens(place, saved, rng, parents):
    layer = MLALayer.from_pretrained(saved("DeepSeek-V3"), 1, device=place.device)
    embedding, head = (place.put(rng.standard_normal(shape, np.float32)) for shape in ((50, 160), (160, 50)))
    cache = layer.new_cache(16, 8)
    manager, prompt = BlockManager(cache), rng.integers(50, size=13).tolist()

    def logits_after(tokens, sequence, **tree):
        return layer(embedding[tokens], cache, manager.advance({sequence: len(tokens)}, **tree)) @ head

    logits_after(prompt[:-1], "plain")
    manager.fork("plain", "drafted")
    plain, drafted, steps = prompt[-1:], prompt[-1:], 0
    while len(plain) < 40:
        plain.append(int(sample(logits_after(plain[-1:], "plain"), temperature=0)[0]))
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    tree = {"parents": [parents]} if parents is TREE else {}
    while len(drafted) < 30:
        candidates = np.where(rng.random(len(parents)) < 0.6, np.array(plain)[len(drafted) - 1 + np.array(depths)], 0)
        candidates[0], before = drafted[-1], manager.length("drafted")
        got = accept(
            [candidates],
            logits_after(candidates.tolist(), "drafted", **tree),
            temperature=0,
            prefix_lens=[before],
            **tree,
        )
        manager.keep("drafted", got.path[0]) if tree else manager.truncate("drafted", int(got.seq_lens[0]))
        kept = get(got.path[0]) if tree else np.arange(len(parents))
        drafted += [*candidates[kept[1 : int(got.commit_lens[0])]], int(got.bonus[0])]
        assert manager.length("drafted") == int(got.seq_lens[0])
        steps += 1
    assert drafted == plain[: len(drafted)] and steps < 22
    step = manager.advance({"plain": 0, "drafted": 0})
    rows = cache.gather(step.block_table, [0, 40, 80], [0, 0])[0]
    assert_close(rows[:40], rows[40:], 1e-4)


def test_a_graph_replays_with_new_offsets(gpu, rng):
    logits, candidates = gpu.put(rng.standard_normal((64, 3, 4), np.float32)), gpu.put(rng.integers(4, size=(64, 3)))
    given = {
        "seeds": gpu.put(np.arange(64)),
        "offsets": gpu.put(np.zeros(64, np.int32)),
        "prefix_lens": gpu.put(np.arange(64)),
    }
    before = on_host(accept(candidates, logits, **given))
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        got = accept(candidates, logits, **given)
        graph = stream.end_capture()
        given["offsets"] += 1
        graph.launch()
        for mine, right in zip(got[:5], accept(candidates, logits, **given), strict=False):
            assert_close(mine, right)
        assert (get(got.bonus) != before.bonus).any()


def test_wild_device_trees_and_caps_stay_in_range(gpu, rng):
    wild = [-(2**63), -1, 0, 0, 1, 2, 5, 2**40]
    given = {"parents": gpu.put(rng.choice(wild, (99, 6))), "verify_lens": gpu.put(rng.choice(wild, 99))}
    q = gpu.put(rng.choice([np.nan, np.inf, -1, 0, 0.5], (99, 5, 3)), np.float32)
    got = on_host(
        accept(gpu.put(rng.choice(wild, (99, 6))), gpu.put(np.zeros((99, 6, 3), np.float32)), draft_probs=q, **given)
    )
    assert set(got.bonus) <= {0, 1, 2} and set(got.path.ravel()) <= set(range(-1, 6))


def test_no_requests(place):
    assert accept(np.zeros((0, 3)), place.put(np.zeros((0, 5), np.float32))).bonus.shape == (0,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": np.zeros((5, 4), np.float32)}, r"logits: expected shape \(6, 4\)"),
        ({"logits": np.zeros((3, 2, 4), np.float32)}, r"logits: expected shape \(2, 3, 4\)"),
        ({"candidates": [1, 2]}, "candidates"),
        ({"draft_probs": np.zeros((2, 3, 4), np.float32)}, r"draft_probs: expected shape \(2, 2, 4\)"),
        ({"uniforms": np.zeros((2, 2))}, r"uniforms: expected shape \(2, 3\)"),
        ({"temperature": [1] * 6}, "temperature: expected a scalar or 2 values"),
        ({"greedy": [True] * 3}, "greedy"),
        ({"verify_lens": [1, 0]}, "verify_lens"),
        ({"prefix_lens": [-1, 0]}, "prefix_lens"),
        ({"parents": [[-1, 0, 1]]}, "parents: expected shape"),
        ({"parents": [[-1, 0, 1], [0, 0, 1]]}, r"parents: expected -1 at \[1, 0\]"),
        ({"parents": [[-1, 2, 0], [-1, 0, 1]]}, r"parents: expected an earlier candidate at \[0, 1\]"),
        ({"parents": [[-1, 0, -1], [-1, 0, 1]]}, r"parents: expected an earlier candidate at \[0, 2\]"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        accept(**{"candidates": np.zeros((2, 3)), "logits": np.zeros((6, 4), np.float32), **changes})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_lengths_never_wrap_around(place, dtype):
    logits, most = place.put(np.eye(2, dtype="f")[[1, 0]]), np.iinfo(dtype).max
    assert get(accept([[0, 1]], logits, temperature=0, prefix_lens=place.put([most - 2], dtype)).seq_lens) == [most]
    with pytest.raises(ValueError, match=f"prefix_lens: expected .* 2 more tokens fit in {dtype}.*got {most}"):
        accept([[0, 1]], logits, temperature=0, prefix_lens=place.put([most], dtype))


def test_the_log_probability_shows_a_row_with_no_possible_token(place):
    logits = place.put([[[0, 9, 0], [-np.inf] * 3], [[np.nan] * 3, [0, 0, 0]]], np.float32)
    tokens, logprobs = sample(logits, temperature=0, return_logprobs=True)
    assert get(tokens).tolist() == [[1, 0], [0, 0]]
    assert np.isneginf(get(logprobs)).tolist() == [[False, True], [True, False]]
    _, logprobs = accept([[0, 1], [0, 1]], logits, temperature=0, return_logprobs=True)
    assert_close(logprobs, [[0, -np.inf], [-np.inf, 0]], 1e-3)
