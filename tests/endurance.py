"""Many serving steps with forks, roll-backs, prefix hits and saved sequences. No page, state or byte may be lost."""

import argparse
import contextlib
import gc
import random
import sys
import time
from collections import Counter, deque
from unittest import mock

import numpy as np

import cupymla
from cupymla.runtime import streams
from cupymla.runtime.context import this_thread
from cupymla.runtime.toolkit import cupy
from tests import v4
from tests.support import BF16, Place, assert_close, get

PAGES, PAGE_SIZE, BATCH, TOKENS, LONGEST = 32, 16, 4, 20, 400
VALUES = 251
"""A token is a whole number under this, which bfloat16 holds exactly."""
STATES = 7
"""Few enough to run out."""
TREE = [-1, 0, 0, 1, 2]
PATHS = [0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]


class Means:
    """Plain `decode`. A token's row is its number, and queries are zero, so a result is the mean of what it sees."""

    takes_trees, share_of_steps = True, 0.9
    inputs = np.repeat(np.arange(VALUES), 576).reshape(-1, 576).astype(BF16)
    """Of each token."""

    def __init__(self, place):
        self.cache, self.q = place.cache(PAGES, PAGE_SIZE), place.put(np.zeros((TOKENS, 4, 576), BF16))

    def __call__(self, step, rows):
        q, keywords = self.q[: len(rows)], {"cu_q_lens": step.cu_q_lens, "tree_mask": step.tree_mask, "scale": 1.0}
        keywords["prefix_groups"] = step.prefix_groups
        self.cache.write(rows[:, :512], rows[:, 512:], step.slots)
        return cupymla.decode(q[..., :512], q[..., 512:], self.cache, step.block_table, step.seq_lens, **keywords)[0]

    def audit_cache(self, step, sequences):
        lengths = step.host.seq_lens
        for part in self.cache.gather(step.block_table, np.cumsum([0, *lengths]), 0 * lengths):
            assert_close(part, np.reshape([token for each in sequences for token in each], (-1, 1)))

    def audit_result(self, got, tokens):
        assert_close(got, np.mean(tokens), rtol=2**-7)


class DeepSeekV4:
    """A layer with a window, a compressor and an indexer. It selects all rows, so that rounding cannot change which."""

    takes_trees, share_of_steps = False, 0.1
    inputs = np.random.default_rng(0).standard_normal((VALUES, v4.HIDDEN)).astype(np.float16)

    def __init__(self, place):
        self.place, self.layer = place, v4.v4_layer(4, place.device, "float16", index_topk=128)
        self.cache = self.layer.new_cache(PAGES, PAGE_SIZE, num_states=STATES)

    def __call__(self, step, x):
        return self.layer(x, self.cache, step)

    def audit_cache(self, step, sequences):
        """Its rows show only in the results."""

    def audit_result(self, got, tokens):
        fresh = v4.run(self.layer, self.place, self.inputs[tokens])[-1]
        assert_close(got, fresh, 2**-6 * np.abs(fresh).max())


MODELS = Means, DeepSeekV4


class Traffic:
    """Keeps each sequence's tokens in a list too."""

    def __init__(self, place, model):
        self.model, self.random, self.counts = model(place), random.Random(0), Counter()
        self.manager, self.tokens = cupymla.BlockManager(self.model.cache), {}
        self.all_states, self.published, self.paused = self.manager.free_states, deque(maxlen=8), deque(maxlen=3)
        self.values = [index % VALUES for index in range(VALUES + TOKENS)]
        self.bank, self.rows = place.put(model.inputs[self.values]), place.put(model.inputs[:TOKENS])
        self.fixed = self.manager.fixed_step(BATCH, TOKENS, LONGEST, prefix_groups=not self.all_states)
        self.graph = None
        if place.on_gpu:
            self.model(self.fixed, self.rows)  # compiles
            cupy.cuda.get_current_stream().begin_capture()
            self.captured = self.model(self.fixed, self.rows)
            self.graph = cupy.cuda.get_current_stream().end_capture()

    def publish(self, seq_id):
        self.manager.publish(seq_id, tokens := self.tokens[seq_id].copy(), salt=(salt := self.random.randrange(2)))
        self.published.append((tokens, salt))

    def free(self, seq_id, why):
        if why == "pre-emptions":
            self.paused.append((self.manager.export(seq_id), self.tokens[seq_id]))
        elif self.random.random() < 0.7:
            self.publish(seq_id)
        self.manager.free(seq_id)
        del self.tokens[seq_id]
        self.counts[why] += 1

    def start(self, seq_id):
        """From a saved state if there is room for one, or else from as much of an earlier request as is cached."""
        if self.paused:
            state, tokens = self.paused.pop()
            with contextlib.suppress(cupymla.OutOfPages):
                self.manager.restore(seq_id, state)
                self.tokens[seq_id] = tokens
                self.counts["restores"] += 1
                return
        tokens, salt = self.random.choice([([], 0), *self.published])
        found = self.manager.match(seq_id, tokens[: LONGEST - TOKENS], salt=salt)
        self.tokens[seq_id] = tokens[:found]
        self.counts["prefix hits"] += found > 0

    def come_and_go(self):
        chance, live, new = self.random.random(), list(self.tokens), self.counts["steps"]
        for seq_id in live:
            if len(self.tokens[seq_id]) > LONGEST - TOKENS:
                return self.free(seq_id, "frees")
        if not live or (chance < 0.04 and len(live) < BATCH):
            self.start(new)
        elif chance < 0.08 and len(live) < BATCH:
            self.manager.fork(parent := self.random.choice(live), new)
            self.tokens[new] = self.tokens[parent].copy()
            self.counts["forks"] += 1
        elif 0.94 < chance <= 0.96:
            self.publish(self.random.choice(live))
        elif chance > 0.96 and len(live) > 1:
            self.free(self.random.choice(live), "frees" if chance > 0.97 else "pre-emptions")

    def step(self, audit):
        self.come_and_go()
        draw, chance = self.random.randrange, self.random.random()
        fixed, trees = chance < 0.9, chance > 0.97 and self.model.takes_trees
        counts = {seq_id: len(TREE) if trees else draw(TOKENS // BATCH + 1) for seq_id in self.tokens}
        self.counts["steps"] += 1
        try:
            parents, into = [TREE] * len(counts) if trees else None, self.fixed if fixed else None
            step = self.manager.advance(counts, parents=parents, into=into)
        except cupymla.OutOfPages:
            return self.free(max(counts), "pre-emptions")
        first = draw(VALUES)
        rows = self.bank[first : first + len(step.host.slots)]
        if fixed and self.graph:
            self.rows.data.copy_from_device_async(rows.data, rows.nbytes)
            self.graph.launch()
            out = self.captured
        else:
            out = self.model(step, rows)
        for seq_id, count in counts.items():
            self.tokens[seq_id] += self.values[first : first + count]
            first += count
        if audit:
            self.audit(step, counts, None if trees else out)
        for seq_id, count in counts.items():
            self.roll_back(seq_id, count, trees)

    def roll_back(self, seq_id, count, tree):
        tokens = self.tokens[seq_id]
        if tree:
            self.manager.keep(seq_id, path := self.random.choice(PATHS))
            tokens[-count:] = [tokens[index - count] for index in path]
            self.counts["branches kept"] += 1
        elif self.random.random() < 0.2:
            length = max(len(tokens) - self.random.randrange(12), 0)
            with contextlib.suppress(*[ValueError] if self.all_states else ()):  # a state goes back only so far
                self.manager.truncate(seq_id, length)
                del tokens[length:]
                self.counts["roll-backs"] += 1

    def audit(self, step, counts, out):
        lengths, table = step.host.seq_lens, get(step.block_table)
        used = {page for row, length in zip(table, lengths, strict=True) for page in row[: -(-length // PAGE_SIZE)]}
        assert self.manager.free_pages == PAGES - len(used)
        self.model.audit_cache(step, [self.tokens[each] for each in counts])
        for seq_id, end in zip(counts, step.host.cu_q_lens[1:], strict=False):
            if out is not None and counts[seq_id]:
                self.model.audit_result(out[end - 1], self.tokens[seq_id])
        if step.prefix_groups is not None:
            self.counts["audits with prefix groups"] += bool(get(step.prefix_groups).max() > 0)

    def run(self, steps):
        for index in range(steps):
            self.step(audit=index % max(steps // 100, 20) == 0)
        for seq_id in list(self.tokens):
            self.free(seq_id, "frees")
        assert (self.manager.free_pages, self.manager.free_states) == (PAGES, self.all_states)


def _settled(place, pool):
    """Bytes in use on the device, and blocks of Python's memory."""
    if place.on_gpu:
        cupy.cuda.get_current_stream().synchronize()
        streams._release_finished()
        assert not streams._in_flight
    gc.collect()
    return pool.used_bytes() if pool else 0, sys.getallocatedblocks()


def endure(place, model, steps):
    """Returns what happened, and how memory stood after a fifth of the steps and after all."""
    pool = cupy.cuda.MemoryPool() if place.on_gpu else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("cupymla.kvcache.sharing.LEAST_SAVING", 1))  # or no prefix is long enough
        stack.enter_context(mock.patch("cupymla.runtime.cached_launch.CAPACITY", 16))  # or it fills for 4,000 steps
        if pool:
            cupy.cuda.Device().synchronize()
            stack.enter_context(cupy.cuda.Stream(non_blocking=True))
            stack.enter_context(cupy.cuda.using_allocator(pool.malloc))
        traffic = Traffic(place, model)
        traffic.run(steps // 5)
        early = _settled(place, pool)
        traffic.run(steps - steps // 5)
        late, counts = _settled(place, pool), traffic.counts
        assert late[0] <= early[0] + 2**16, "device memory grew by more than a table and a step"
        assert late[1] <= early[1] + 20_000, "Python's memory grew by more than its bounded caches hold"
        del traffic
        vars(this_thread).pop("workspace", None)
        deadline = time.monotonic() + 5  # the driver reports the end of a graph when it likes
        while (left := _settled(place, pool)[0]) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not left, "device memory outlives the cache and the manager"
        if pool:
            pool.free_all_blocks()
    return counts, early, late


def main():
    parser = argparse.ArgumentParser(prog="scripts/endurance", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="(default: %(default)s)")
    parser.add_argument("--device", help='"cpu" or "cuda" (default: the GPU if there is one)')
    arguments = parser.parse_args()
    place = Place(cupymla.PagedCache(1, 1, device=arguments.device).device)
    for model in MODELS:
        start = time.monotonic()
        counts, early, late = endure(place, model, round(arguments.steps * model.share_of_steps))
        events = ", ".join(f"{count} {name}" for name, count in counts.items())
        print(f"{model.__name__}: {events} in {time.monotonic() - start:.0f} s")
        print(f"Every page is free. Device bytes in use went from {early[0]} to {late[0]}, and to 0 without the cache.")
        print(f"Blocks of Python's memory went from {early[1]} to {late[1]}.")


if __name__ == "__main__":
    main()
