"""The prefix cache, and random histories of all that a manager does, against a plain model.

Each row holds a number that follows from the salt and all tokens up to its own, so a wrong row cannot pass.
"""

import copy
import itertools
import pickle
import time
import zlib
from unittest import mock

import numpy as np
import pytest

from cupymla import BlockManager, OutOfPages, PagedCache
from cupymla.kvcache.cache import cache_of, memory_of, rings_of
from cupymla.kvcache.group import CacheGroup, CacheSettings, CacheSpec, RingSpec
from cupymla.runtime import parse_device
from cupymla.specs.pool import Memory
from tests.support import Place, get

PLAIN = CacheGroup(CacheSpec(8, 0, "float32"), CacheSpec(16, 0, "float32"))
STATEFUL = CacheGroup(CacheSpec(8, 0, "float32", 6), CacheSpec(16, 0, "float32", 2), (RingSpec(5, 8), RingSpec(11, 8)))
ROLLBACK = 3


def marks(salt, tokens):
    sums = itertools.accumulate(tokens, lambda sum, token: zlib.crc32(bytes([token]), sum), initial=salt or 0)
    return np.array([each % 2**24 for each in sums][1:], np.float32)


class World:
    """A manager, with what each of its sequences should hold."""

    def __init__(self, place, group, pages, page_size, states=None, rollback=ROLLBACK):
        self.place, self.size, self.pages, self.tokens, self.salts = place, page_size, pages, {}, {}
        self.cache = group.allocate(
            CacheSettings(pages, page_size, num_states=states, rollback=rollback), Memory(parse_device(place.device))
        )
        self.manager = BlockManager(self.cache)

    def _places(self, table, state, first, end):
        """For each cache: the slots of what tokens `first` to `end` leave there, and those tokens.

        Without `first`, they are those that a layer would read.
        """
        for pool in map(memory_of, (self.cache, self.cache.index_keys)):
            last = np.array([t for t in range(first or 0, end) if (t + 1) % pool.tokens_per_row == 0], int)
            yield pool, table[last // self.size] * pool.page_size + last % self.size // pool.tokens_per_row, last
        for ring in rings_of(self.cache):
            last = np.arange(max(first or 0, end - (ring.reach if first is None else ring.pool.page_size)), end)
            yield ring.pool, state * ring.pool.page_size + last % ring.pool.page_size, last

    def advance(self, new):
        step = self.manager.advance({name: len(tokens) for name, tokens in new.items()}).host
        states = np.zeros((len(new), 2), int) if step.states is None else step.states.reshape(-1, 2)
        old = {name: len(self.tokens.setdefault(name, [])) for name in new}
        for row, (name, tokens) in enumerate(new.items()):
            self.tokens[name] = self.tokens[name] + tokens
            values = marks(self.salts.setdefault(name, None), self.tokens[name])
            for pool, slots, last in self._places(step.block_table[row], states[row, 1], old[name], len(values)):
                rows = np.repeat(values[last, None], pool.latent_dim, 1)
                cache_of(pool, 1.0).write(self.place.put(rows), None, slots)
        for row, name in enumerate(new):  # after all the writes, a layer must still find what it reads
            self.check(name, step.block_table[row], states[row, 0], old[name])

    def check(self, name, table, state, length):
        values = marks(self.salts[name], self.tokens[name])
        for pool, slots, last in self._places(table, state, None, length):
            found = get(cache_of(pool, 1.0).read(slots)[0])
            np.testing.assert_array_equal(found, np.repeat(values[last, None], pool.latent_dim, 1))

    def check_all(self):
        self.advance({name: [] for name in self.tokens})
        assert all(self.manager.length(name) == len(tokens) for name, tokens in self.tokens.items())
        table = self.manager.advance(dict.fromkeys(self.tokens, 0)).host.block_table
        held = {
            page
            for row, each in zip(table, self.tokens.values(), strict=True)
            for page in row[: -(-len(each) // self.size)]
        }
        assert self.manager.free_pages == self.pages - len(held)

    def match(self, name, tokens, salt=None):
        length = self.manager.match(name, tokens, salt=salt)
        self.tokens[name], self.salts[name] = tokens[:length], salt
        return length

    def serve(self, tokens, salt=None):
        """A whole request. Gives the length of its hit."""
        length = self.match("request", tokens, salt)
        self.advance({"request": tokens[length:]})
        self.manager.publish("request", tokens, salt=salt)
        self.free("request")
        return length

    def peek(self, tokens, salt=None):
        length = self.match("peek", tokens, salt)
        self.check_all()
        self.free("peek")
        return length

    def free(self, name):
        self.manager.free(name)
        del self.tokens[name]


@pytest.mark.parametrize("group", [PLAIN, STATEFUL], ids=["plain", "stateful"])
@pytest.mark.parametrize("seed", range(4))
def test_random_histories(place, group, seed):
    rng, names = np.random.default_rng(seed), itertools.count()
    world, other = World(place, group, 13, 4, 7), World(place, group, 99, 10, 3, rollback=seed * 2)
    texts, saved, counts = [rng.integers(0, 3, 30).tolist()], [], dict.fromkeys(("hits", "full", "restored"), 0)
    for _ in range(300):
        live, manager = list(world.tokens), world.manager
        name = live[rng.integers(len(live))] if live else None
        action = rng.choice(
            ["advance"] * 3 + ["match", "publish"] * 2 + ["fork", "truncate", "export", "restore", "free"]
        )
        action = "match" if name is None else "free" if len(live) > 6 else action
        try:
            if action == "advance":
                chosen = rng.permutation(live)[: rng.integers(1, 4)].tolist()
                world.advance({each: rng.integers(0, 3, rng.choice([0, 1, 2, 3, 9])).tolist() for each in chosen})
            elif action == "match":
                text = texts[-rng.integers(1, min(len(texts), 4) + 1)]
                text = text[: len(text) - rng.integers(3)] + rng.integers(0, 3, rng.integers(3)).tolist()
                length = world.match(next(names), text, [None, None, 7][rng.integers(3)])
                assert length < max(len(text), 1) and (group is STATEFUL or length % 4 == 0)
                counts["hits"] += length > 0
            elif action == "publish":
                texts.append(world.tokens[name][: len(world.tokens[name]) - rng.integers(2)])
                manager.publish(name, texts[-1], salt=world.salts[name])
            elif action == "fork":
                manager.fork(name, child := next(names))
                world.tokens[child], world.salts[child] = world.tokens[name], world.salts[name]
            elif action == "truncate":
                length = max(len(world.tokens[name]) - rng.choice([1, 2, 3, 7]), 0)
                try:
                    manager.truncate(name, length)
                    world.tokens[name] = world.tokens[name][:length]
                except ValueError as error:
                    assert group is STATEFUL and "rollback" in str(error)
            elif action == "export":  # by way of caches of another page size and rollback
                other.manager.restore(0, manager.export(name))
                other.tokens[0], other.salts[0] = world.tokens[name], world.salts[name]
                other.check_all()
                saved.append((other.manager.export(0), world.tokens[name], world.salts[name]))
                other.free(0)
            elif action == "restore" and saved:
                state, tokens, salt = saved[rng.integers(len(saved))]
                manager.restore(new := next(names), state)
                world.tokens[new], world.salts[new] = tokens, salt
                counts["restored"] += 1
            elif action == "free":
                world.free(name)
        except OutOfPages:
            counts["full"] += 1
            world.check_all()
            world.free(name)
        world.check_all()
    for name in list(world.tokens):
        world.free(name)
    assert world.manager.free_pages == 13 and world.manager.free_states == (7 if group is STATEFUL else None)
    assert all(counts.values()), counts
    world.advance({"all": [1] * 13 * 4})  # which evicts everything
    index = world.manager._prefixes
    assert not (index._nodes or index._roots or index._ends or index._pages.nodes or index._states.nodes)


def test_match_finds_the_longest_prefix_and_leaves_a_token(place):
    world, text = World(place, PLAIN, 16, 4), list(range(14))
    assert world.serve(text) == 0 and world.manager.free_pages == 16
    assert [world.peek(text[:end]) for end in (0, 1, 4, 5, 12, 13, 14)] == [0, 0, 0, 4, 8, 12, 12]
    assert world.peek([*text[:9], 99, *text[10:]]) == 8 and world.peek([99, *text[1:]]) == 0
    assert world.peek(text[4:]) == 0, "the same tokens at another place are other rows"
    assert world.manager.match("array", place.put(text, np.int32)) == 12


def test_another_salt_or_other_tokens_never_match_whatever_their_hash(place):
    manager, text = World(place, PLAIN, 16, 4).manager, [-1] * 9
    manager.advance({0: 9})
    manager.publish(0, text, salt=-1)
    assert hash(-1) == hash(-2) and hash(5) == hash(5 + 2**61 - 1)
    tries = [(text, -1), (text, -2), (text, None), ([-2] * 9, -1), ([2**32 - 1] * 9, -1)]
    assert [manager.match(n + 1, tokens, salt=salt) for n, (tokens, salt) in enumerate(tries)] == [8, 0, 0, 0, 0]


def test_the_least_recently_used_go_first_and_tails_before_heads(place):
    world, a, b = World(place, PLAIN, 6, 4), [1] * 12, [2] * 12
    world.serve(a), world.serve(b), world.peek([*a, 0])
    for taken, want in [(1, (12, 8)), (2, (12, 4)), (3, (12, 0)), (4, (8, 0)), (6, (0, 0))]:
        trial = copy.deepcopy(world)
        trial.advance({"new": [3] * 4 * taken})
        assert (trial.peek([*a, 0]), trial.peek([*b, 0])) == want


def test_a_head_that_two_sequences_computed_outlasts_both_tails(place):
    world, head = World(place, PLAIN, 6, 4), [1] * 8
    world.advance({"a": head + [2] * 4, "b": head + [3] * 4})
    for name in "ab":
        world.manager.publish(name, world.tokens[name])
    world.free("a"), world.free("b")
    world.advance({"new": [4] * 12})  # b's copy of the head, and a's tail
    assert world.peek(head + [3] * 5) == 12 and world.peek(head + [2] * 5) == 8


@pytest.mark.parametrize(("pages", "found"), [(3, 8), (2, 4)])
def test_a_published_page_is_copied_before_a_write_or_withdrawn_if_there_is_no_room(place, pages, found):
    world = World(place, PLAIN, pages, 4)
    world.advance({0: [1] * 8})
    world.manager.publish(0, [1] * 8)
    world.manager.truncate(0, 6)
    world.tokens[0] = [1] * 6
    assert world.manager.pages_needed({0: 2}) == 0
    world.advance({0: [2, 2]})
    assert world.peek([1] * 9) == found


def test_only_tokens_that_are_cached_and_follow_each_other_are_published(place):
    manager = World(place, PLAIN, 16, 4).manager
    manager.advance({0: 7})
    manager.publish(0, [1] * 20)
    assert manager.match(1, [1] * 20) == 4
    manager.advance({0: 5}, parents=[[-1, 0, 0, 1, 2]])
    manager.publish(0, [1] * 12)
    assert manager.match(2, [1] * 20) == 4
    with pytest.raises(ValueError, match="call keep first"):
        manager.export(0)


def test_with_states_a_hit_lies_within_the_rollback_of_a_published_end(place):
    world, text = World(place, STATEFUL, 32, 4, 4), list(range(23))
    world.serve(text[:10]), world.serve(text[:22])
    hits = [world.peek([*text[:end], 99]) for end in range(24)]
    assert hits == [0] * 7 + [7, 8, 9] + [10] * 9 + [19, 20, 21, 22, 22]
    world.advance({name: [5] for name in "abc"})  # the older state is evicted
    assert world.peek([*text[:12], 99]) == 0 and world.peek(text) == 22


def test_too_few_states_change_nothing(place):
    world = World(place, STATEFUL, 32, 4, 2)
    world.advance({"a": [1] * 9, "b": [2]})
    assert [world.manager.states_needed(each) for each in ({"a": ROLLBACK}, {"a": ROLLBACK + 1}, {"c": 1})] == [0, 1, 1]
    for new in ({"a": ROLLBACK + 1}, {"b": 1, "c": 1}):
        with pytest.raises(OutOfPages, match=r"1 states are needed, and 0 of 2 are free.*num_states"):
            world.manager.advance(new)
    with pytest.raises(ValueError, match="expected chains"):
        world.manager.advance({"a": 3}, parents=[[-1, 0, 0]])
    assert "c" not in world.manager
    world.check_all()


def test_bad_arguments(place):
    manager = World(place, PLAIN, 4, 4).manager
    manager.advance({0: 8})
    for error, words, call in [
        (ValueError, "seq_id: expected an id that is not in use", lambda: manager.match(0, [1])),
        (ValueError, "seq_id: expected the id of a live sequence", lambda: manager.publish(1, [1])),
        (ValueError, "tokens", lambda: manager.match(1, [1.5])),
        (TypeError, "tokens", lambda: manager.publish(0, "text")),
        (ValueError, "tokens", lambda: manager.match(1, [[1, 2]])),
        (TypeError, "salt", lambda: manager.match(1, [1], salt=[1])),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert 1 not in manager and manager.free_pages == 2


def test_a_long_prefix_is_found_in_a_time_that_does_not_grow_with_the_cache():
    def seconds(manager, tokens):
        times = []
        for _ in range(5):
            start = time.process_time()
            assert manager.match("hit", tokens) == len(tokens) - 16
            times.append(time.process_time() - start)
            manager.free("hit")
        return min(times)

    manager = BlockManager(PagedCache(2**17, 16, latent_dim=1, rope_dim=0, device="cpu"))
    texts, times = np.random.default_rng(0).integers(0, 2**17, (16, 2**17)), []
    for index, text in enumerate(texts):
        manager.advance({index: len(text)})
        manager.publish(index, text)
        manager.free(index)
        times += [seconds(manager, texts[0])] if index in (0, 15) else []
    assert times[1] < 4 * times[0] and times[1] < 4 * 8 * seconds(manager, texts[0, : 2**14])
    assert pickle.loads(pickle.dumps(manager)).match("hit", texts[3]) == 2**17 - 16


def test_a_prefix_stays_while_any_sequence_holds_a_copy_of_it(place):
    world, text = World(place, PLAIN, 6, 4), list(range(17))
    for name, length in (("a", 8), ("b", 16)):
        world.advance({name: text[:length]})
        world.manager.publish(name, text)
    world.free("a")
    world.advance({"c": [9] * 8})
    assert world.peek(text) == 16


def test_a_sequence_that_publishes_after_every_step_flushes_no_others(place):
    world, text = World(place, STATEFUL, 30, 4, 7), [9] * 50
    for index in range(3):
        world.serve([index] * 6)
    world.advance({"long": text[:5]})
    world.manager.publish("long", text)
    assert world.peek(text) == 5  # which makes that state worth keeping
    for _ in text[5:]:
        world.advance({"long": [9]})
        world.manager.publish("long", text)
    assert [world.peek([*each, 8]) for each in ([0] * 6, [1] * 6, [2] * 6, text[:5], text)] == [6, 6, 6, 5, 50]


def test_publishing_the_same_tokens_again_keeps_the_state_that_serves_more(place):
    world, text = World(place, STATEFUL, 30, 4, 7), list(range(13))
    world.advance({"a": text[:10]})
    world.manager.publish("a", text[:10])
    world.advance({"a": text[10:]})
    world.manager.publish("a", text[:10])
    assert world.peek(text[:8]) == 7


def test_a_match_looks_only_at_the_states_that_can_serve_it():
    manager = World(Place("cpu"), STATEFUL, 400, 16, 300).manager
    for index in range(300):
        manager.advance({index: 9})
        manager.publish(index, [1, 1, index, *[2] * 6])
    with mock.patch.object(manager._prefixes, "_shared_with", wraps=manager._prefixes._shared_with) as looked:
        assert manager.match("hit", [1, 1, 7, *[2] * 9]) == 9
    assert looked.call_count == 1
