import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from cupymla import BlockManager, OutOfPages, PagedCache, decode
from cupymla.runtime import ExecContext
from tests.support import FORMATS, assert_close, get

FIELDS = ("block_table", "seq_lens", "cu_q_lens", "slots", "positions", "tree_mask")


def write(place, cache, step, tokens):
    rows = np.reshape(tokens, (-1, 1)).astype("f")
    cache.write(*(place.put(rows.repeat(width, 1)) for width in (cache.latent_dim, cache.rope_dim)), step.slots)


def contents(cache, step):
    """Each sequence's tokens, from both parts of its rows."""
    totals = np.cumsum([0, *step.host.seq_lens])
    latent, rope = map(get, cache.gather(step.block_table, totals, np.zeros(len(totals) - 1), dtype="float32"))
    assert_close(latent, rope[:, :1], rtol=1e-6)
    return [rope[start:end, 0].tolist() for start, end in itertools.pairwise(totals)]


@pytest.mark.parametrize("page_size", [1, 4, 7])
def test_against_a_list_of_tokens_per_sequence(place, page_size):
    pages, ids = 60 // page_size, st.sampled_from([0, 1, "a", ("b", 2), None])

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.caches = [
                place.cache(pages, page_size, latent_dim=16, rope_dim=16, format=format, dtype="float32")
                for format in ("float32", "int8_grouped")
            ]
            self.manager, self.counter = BlockManager(*self.caches), itertools.count(1)
            self.tokens, self.trees = {}, {}
            self.fixed = [self.manager.fixed_step(batch, 45, 200, trees=True) for batch in (5, 7)]

        def live(self, data):
            return data.draw(st.sampled_from(list(self.tokens)))

        def compare(self, step, order):
            for name in FIELDS:
                if getattr(step.host, name) is not None:
                    np.testing.assert_array_equal(get(getattr(step, name)), getattr(step.host, name))
            for cache in self.caches:
                padding = [[]] * (len(step.seq_lens) - len(order))
                assert contents(cache, step) == [self.tokens[each] for each in order] + padding
            older = min(step.host.seq_lens - np.diff(step.host.cu_q_lens), default=0) // page_size
            same = (step.host.block_table == step.host.block_table[:1]).all(axis=0)[:older]
            shared = 0 if step in self.fixed or len(order) < 2 else same.cumprod().sum() * page_size
            assert step.shared_prefix == step.host.shared_prefix == shared and type(step.shared_prefix) is int

        @rule(counts=st.dictionaries(ids, st.integers(0, 9)), tree=st.booleans(), data=st.data())
        def advance(self, counts, tree, data):
            parents = [
                [data.draw(st.integers(min(i - 1, 0), i - 1)) if tree else i - 1 for i in range(count)]
                for count in counts.values()
            ]
            free, needed = self.manager.free_pages, self.manager.pages_needed(counts)
            into = data.draw(st.sampled_from([None, None, *self.fixed]))
            try:
                step = self.manager.advance(counts, parents=parents if tree else None, into=into)
            except OutOfPages:
                assert needed > free == self.manager.free_pages
                return
            assert self.manager.free_pages == free - needed
            new, positions = [], []
            for seq_id, its_parents in zip(counts, parents, strict=True):
                tokens, depths = self.tokens.setdefault(seq_id, []), []
                for parent in its_parents:
                    depths.append(depths[parent] + 1 if parent >= 0 else 0)
                positions += [len(tokens) + depth for depth in depths]
                new += [next(self.counter) for _ in depths]
                tokens += new[len(new) - len(depths) :]
                self.trees[seq_id] = its_parents
            assert step.host.positions[: len(new) if into else None].tolist() == positions
            totals = step.host.cu_q_lens[: len(counts) + 1 if into else None]
            assert totals.tolist() == [0, *itertools.accumulate(counts.values())]
            for cache in self.caches:
                write(place, cache, step, new + [-1] * (len(step.slots) - len(new)))
            self.compare(step, counts)

        @precondition(lambda self: self.tokens)
        @rule(child=ids, data=st.data())
        def fork(self, child, data):
            if child not in self.tokens:
                parent, free = self.live(data), self.manager.free_pages
                self.manager.fork(parent, child)
                self.tokens[child], self.trees[child] = list(self.tokens[parent]), self.trees[parent]
                assert self.manager.free_pages == free

        @precondition(lambda self: self.tokens)
        @rule(data=st.data())
        def truncate(self, data):
            seq_id = self.live(data)
            length = data.draw(st.integers(0, len(self.tokens[seq_id])))
            self.manager.truncate(seq_id, length)
            self.tokens[seq_id], self.trees[seq_id] = self.tokens[seq_id][:length], []

        @precondition(lambda self: any(self.trees.values()))
        @rule(data=st.data())
        def keep(self, data):
            seq_id = data.draw(st.sampled_from([each for each, tree in self.trees.items() if tree]))
            parents, tokens = self.trees[seq_id], self.tokens[seq_id]
            path = [data.draw(st.integers(-1, len(parents) - 1))]
            while path[0] >= 0:
                path.insert(0, parents[path[0]])
            try:
                self.manager.keep(seq_id, [*path[1:], -1])
            except OutOfPages:
                assert self.manager.free_pages <= -(-len(path) // page_size)
                return
            base = len(tokens) - len(parents)
            self.tokens[seq_id], self.trees[seq_id] = tokens[:base] + [tokens[base + i] for i in path[1:]], []

        @precondition(lambda self: self.tokens)
        @rule(data=st.data())
        def free(self, data):
            seq_id = self.live(data)
            self.manager.free(seq_id)
            del self.tokens[seq_id], self.trees[seq_id]

        @invariant()
        def lengths_agree(self):
            for seq_id in ids.elements:
                assert (seq_id in self.manager) == (seq_id in self.tokens)
            assert all(self.manager.length(each) == len(tokens) for each, tokens in self.tokens.items())

        def teardown(self):
            step = self.manager.advance(dict.fromkeys(self.tokens, 0))
            self.compare(step, self.tokens)
            rows = zip(step.host.block_table, step.host.seq_lens, strict=True)
            used = {page for row, length in rows for page in row[: -(-length // page_size)]}
            assert self.manager.free_pages == pages - len(used)
            for seq_id in self.tokens:
                self.manager.free(seq_id)
            assert self.manager.free_pages == pages

    examples = 15 if place.on_gpu else 100
    seeded = settings(max_examples=examples, stateful_step_count=40, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(Machine, settings=seeded)


def test_a_mixed_step(place):
    manager = BlockManager(place.cache(4))
    manager.advance({"old": 70})
    step = manager.advance({"old": 1, "new": 3})
    assert get(step.positions).tolist() == [70, 0, 1, 2]
    assert get(step.slots).tolist() == [70, 128, 129, 130]
    assert get(step.seq_lens).tolist() == [71, 3]
    assert step.tree_mask is None and step.block_table.shape == (2, 2)
    assert type(step.slots) is type(place.put([0])) and type(step.host.slots) is np.ndarray


@pytest.mark.parametrize("format", FORMATS)
def test_a_tree_attends_along_its_branches_and_one_is_kept(place, format):
    cache = place.cache(4, 4, format=format)
    manager = BlockManager(cache)
    write(place, cache, manager.advance({0: 2}), [1, 1])
    step = manager.advance({0: 5}, parents=place.put([[-1, 0, 0, 2, 1]]))
    assert get(step.tree_mask).tolist() == [0b1, 0b11, 0b101, 0b1101, 0b10011]
    assert get(step.positions).tolist() == [2, 3, 3, 4, 4]
    write(place, cache, step, [4, 2, 8, 16, 32])
    q = [place.put(np.zeros((5, 1, width), "f")) for width in (512, 64)]
    out, _ = decode(
        *q, cache, step.block_table, step.seq_lens, scale=1, cu_q_lens=step.cu_q_lens, tree_mask=step.tree_mask
    )
    assert_close(out[:, 0, 0], [2, 2, 3.5, 6, 8], 1e-5)
    manager.fork(0, 1)
    manager.keep(0, place.put([0, 2, 3, -1, -1]))
    manager.keep(1, [0, 1, 4])
    assert contents(cache, manager.advance({0: 0, 1: 0})) == [[1, 1, 4, 8, 16], [1, 1, 4, 2, 32]]


def test_a_tree_of_64(place):
    step = BlockManager(place.cache(1)).advance({0: 64}, parents=[range(-1, 63)])
    assert get(step.tree_mask).tolist() == [2 ** (i + 1) - 1 for i in range(64)]


def test_the_last_user_of_a_shared_page_keeps_it():
    manager = BlockManager(PagedCache(3, 4, device="cpu"))
    manager.advance({"a": 2})
    manager.fork("a", "b")
    manager.fork("a", "c")
    assert [manager.pages_needed(dict.fromkeys(ids, 1)) for ids in ("a", "ab", "abc")] == [1, 2, 2]
    with pytest.raises(OutOfPages, match="3 pages are needed, and 2 of 3 are free"):
        manager.advance({"a": 1, "b": 1, "d": 1})
    assert (manager.free_pages, manager.length("a"), "d" in manager) == (2, 2, False)
    assert issubclass(OutOfPages, RuntimeError)


def test_the_shared_prefix():
    manager = BlockManager(PagedCache(40, 4, device="cpu"))
    assert manager.advance({"a": 22}).shared_prefix == manager.advance({}).shared_prefix == 0
    for child, length in {"b": 22, "c": 14, "d": 8, "e": 3}.items():
        manager.fork("a", child)
        manager.truncate(child, length)
    for counts, shared in [
        ({"a": 0, "b": 0}, 20),
        ({"a": 9, "b": 9}, 20),
        ({"a": 1, "c": 9, "b": 1}, 12),
        ({"a": 1, "d": 20, "c": 1}, 8),
        ({"b": 1, "c": 1, "d": 1, "a": 1}, 8),
        ({"b": 1, "d": 1, "c": 1, "a": 1}, 8),
        ({"a": 1, "e": 9, "b": 1}, 0),
        ({"a": 1, "e": 1, "b": 1}, 0),
        ({"a": 1, "new": 1}, 0),
    ]:
        assert manager.advance(counts).shared_prefix == shared, counts
    assert manager.advance({"a": 1, "b": 1}, into=manager.fixed_step(2, 2, 64)).shared_prefix == 0


def test_only_changes_travel(gpu, monkeypatch):
    manager, sent, upload = BlockManager(gpu.cache(8000, 1, latent_dim=16, rope_dim=0)), [], ExecContext.upload
    manager.advance(dict.fromkeys(range(4), 1500))
    monkeypatch.setattr(ExecContext, "upload", lambda ctx, values: sent.extend(values) or upload(ctx, values))
    step = manager.advance(dict.fromkeys(range(4), 1))
    assert 0 < sum(each.nbytes for each in sent) < 200
    np.testing.assert_array_equal(get(step.block_table), step.host.block_table)


def test_bad_requests_change_nothing():
    cache = PagedCache(40, 4, device="cpu")
    manager = BlockManager(cache)
    manager.advance({"a": 3}, parents=[[-1, 0, 0]])
    for call, error, message in [
        (lambda: BlockManager(), ValueError, "caches: expected at least one"),
        (lambda: BlockManager(cache, cache), ValueError, "caches: expected each cache once"),
        (lambda: BlockManager(cache, PagedCache(40, 8, device="cpu")), ValueError, "caches: expected the same"),
        (lambda: BlockManager([cache]), TypeError, "expected a PagedCache"),
        (lambda: manager.advance([("a", 1)]), TypeError, "new_tokens: expected a dict"),
        (lambda: manager.advance({"b": 1, "a": -1}), ValueError, r"new_tokens\['a'\]: expected at least 0"),
        (lambda: manager.advance({"b": 1.5}), TypeError, r"new_tokens\['b'\]: expected an integer"),
        (lambda: manager.advance({"b": 2}, parents=[[-1]]), ValueError, r"parents: expected rows of lengths \[2\]"),
        (lambda: manager.advance({"b": 2}, parents=[[-1, 1]]), ValueError, r"parents: .*at \[0, 1\], got 1"),
        (lambda: manager.advance({"b": 65}, parents=[range(-1, 64)]), ValueError, "parents: expected at most 64"),
        (lambda: manager.fork("x", "b"), ValueError, "parent: .*got 'x'"),
        (lambda: manager.fork("a", "a"), ValueError, "child: .*got 'a'"),
        (lambda: manager.truncate("a", 4), ValueError, "length: expected at most 3"),
        (lambda: manager.truncate("a", -1), ValueError, "length: expected at least 0"),
        (lambda: manager.free("x"), ValueError, "seq_id"),
        (lambda: manager.length("x"), ValueError, "seq_id"),
        (lambda: manager.keep("a", [0, 3]), ValueError, "path: .*got 3"),
        (lambda: manager.keep("a", [0, 1, 2]), ValueError, "path: expected a root and then each token's child"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (manager.free_pages, manager.length("a"), "b" in manager) == (39, 3, False)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("first_look", [0, 1, 7, 60])
def test_a_mirrored_table_follows_rows_that_change_places(rng, fixed, first_look):
    """A cache in torch's memory has a copy of the table on the host too, which takes the same edits as a GPU's."""
    torch = pytest.importorskip("torch")
    rows = np.zeros((4000, 2, 1), np.float32)
    manager, plain = (BlockManager(PagedCache.from_rows(each, latent_dim=1)) for each in (torch.tensor(rows), rows))
    into = manager.fixed_step(8, 24, 400) if fixed else None
    for turn in range(100):
        counts = {seq_id: int(rng.integers(4)) for seq_id in rng.permutation(9)[: rng.integers(1, 9)].tolist()}
        step, want = manager.advance(counts, into=into), plain.advance(counts)
        assert step.slots[: len(want.slots)].tolist() == want.slots.tolist()
        last = list(counts)[-1]
        for each in (manager, plain):
            each.truncate(last, each.length(last) // 2)
        if turn == first_look or (turn > first_look and not fixed):  # a fixed step's array stays up to date
            on_host = step.host.block_table
        for table in [step.block_table] if turn < first_look else [step.block_table, on_host]:
            for row, length in enumerate(want.seq_lens):
                assert table[row, : -(-length // 2)].tolist() == want.block_table[row, : -(-length // 2)].tolist()
