"""Many serving steps with forks, roll-backs and frees, after which no page and no memory may be missing."""

import argparse
import contextlib
import gc
import random
import sys
import time
from collections import Counter

import numpy as np

import cupymla
from cupymla.runtime import streams
from cupymla.runtime.context import this_thread
from cupymla.runtime.toolkit import cupy
from tests.support import BF16, Place, assert_close, get

PAGES, PAGE_SIZE, BATCH, TOKENS, LONGEST = 32, 16, 4, 20, 400
VALUES = 251
"""A token is a row of one whole number under this, which bfloat16 holds exactly."""
TREE = [-1, 0, 0, 1, 2]
PATHS = [0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]


class Traffic:
    """Keeps each sequence's tokens in a list too. Queries are zero, so a result is the mean of what it sees."""

    def __init__(self, place):
        self.place, self.random, self.counts = place, random.Random(0), Counter()
        self.cache = place.cache(PAGES, PAGE_SIZE)
        self.manager, self.tokens = cupymla.BlockManager(self.cache), {}
        self.values = [index % VALUES for index in range(VALUES + TOKENS)]
        self.bank = place.put(np.repeat(self.values, 576).reshape(-1, 576), BF16)
        self.rows, self.q = self.bank[:TOKENS].copy(), place.put(np.zeros((TOKENS, 4, 576), BF16))
        self.fixed = self.manager.fixed_step(BATCH, TOKENS, LONGEST)
        self.graph = None
        if place.on_gpu:
            cupy.cuda.get_current_stream().begin_capture()
            self.captured = self.attend(self.fixed, self.rows)
            self.graph = cupy.cuda.get_current_stream().end_capture()

    def attend(self, step, rows):
        q, keywords = self.q[: len(rows)], {"cu_q_lens": step.cu_q_lens, "tree_mask": step.tree_mask, "scale": 1.0}
        self.cache.write(rows[:, :512], rows[:, 512:], step.slots)
        return cupymla.decode(q[..., :512], q[..., 512:], self.cache, step.block_table, step.seq_lens, **keywords)[0]

    def free(self, seq_id, why):
        self.manager.free(seq_id)
        del self.tokens[seq_id]
        self.counts[why] += 1

    def come_and_go(self):
        chance, live, new = self.random.random(), list(self.tokens), self.counts["steps"]
        for seq_id in live:
            if len(self.tokens[seq_id]) > LONGEST - TOKENS:
                return self.free(seq_id, "frees")
        if not live or (chance < 0.02 and len(live) < BATCH):
            self.manager.advance({new: 0})
            self.tokens[new] = []
        elif chance < 0.06 and len(live) < BATCH:
            self.manager.fork(parent := self.random.choice(live), new)
            self.tokens[new] = self.tokens[parent].copy()
            self.counts["forks"] += 1
        elif chance > 0.97 and len(live) > 1:
            self.free(self.random.choice(live), "frees")

    def step(self, audit):
        self.come_and_go()
        draw, chance = self.random.randrange, self.random.random()
        fixed, trees = chance < 0.9, chance > 0.97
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
            out = self.attend(step, rows)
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
            del tokens[max(len(tokens) - self.random.randrange(12), 0) :]
            self.manager.truncate(seq_id, len(tokens))
            self.counts["roll-backs"] += 1

    def audit(self, step, counts, out):
        lengths, table = step.host.seq_lens, get(step.block_table)
        used = {page for row, length in zip(table, lengths, strict=True) for page in row[: -(-length // PAGE_SIZE)]}
        assert self.manager.free_pages == PAGES - len(used)
        stored = self.cache.gather(step.block_table, np.cumsum([0, *lengths]), 0 * lengths)
        for part in stored:
            assert_close(part, np.reshape([token for each in counts for token in self.tokens[each]], (-1, 1)))
        for seq_id, end in zip(counts, step.host.cu_q_lens[1:], strict=False):
            if out is not None and counts[seq_id]:
                assert_close(out[end - 1], np.mean(self.tokens[seq_id]), rtol=2**-7)

    def run(self, steps):
        for index in range(steps):
            self.step(audit=index % max(steps // 100, 20) == 0)
        for seq_id in list(self.tokens):
            self.free(seq_id, "frees")
        assert self.manager.free_pages == PAGES


def _settled(place, pool):
    """Bytes in use on the device, and blocks of Python's memory."""
    if place.on_gpu:
        cupy.cuda.get_current_stream().synchronize()
        streams._release_finished()
        assert not streams._in_flight
    gc.collect()
    return pool.used_bytes() if pool else 0, sys.getallocatedblocks()


def endure(place, steps):
    """Returns what happened, and how memory stood after a fifth of the steps and after all."""
    pool = cupy.cuda.MemoryPool() if place.on_gpu else None
    with contextlib.ExitStack() as stack:
        if pool:
            cupy.cuda.Device().synchronize()
            stack.enter_context(cupy.cuda.Stream(non_blocking=True))
            stack.enter_context(cupy.cuda.using_allocator(pool.malloc))
        traffic = Traffic(place)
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
    arguments, start = parser.parse_args(), time.monotonic()
    counts, early, late = endure(Place(cupymla.PagedCache(1, 1, device=arguments.device).device), arguments.steps)
    print(", ".join(f"{count} {name}" for name, count in counts.items()), f"in {time.monotonic() - start:.0f} s")
    print(f"Every page is free. Device bytes in use went from {early[0]} to {late[0]}, and to 0 without the cache.")
    print(f"Blocks of Python's memory went from {early[1]} to {late[1]}.")


if __name__ == "__main__":
    main()
