"""What each process of test_distributed.py runs: `python ranks.py FOLDER DEVICE BACKEND`, as under torchrun.

It runs every scenario, and saves the results. FOLDER/layers.pickle lists the layers' work.
"""

import datetime
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cupymla
from cupymla import distributed
from tests.support import TOLERANCE, assert_close, attend, get, visibility

PAGE, HEADS, SCALE = 8, 16, 0.125


class Sequences:
    """Random sequences, spread over the ranks in a cache that is otherwise NaN, and whole on the host."""

    def __init__(self, device, dtype="bfloat16", pages=128, group=None):
        pool = torch.full((pages, PAGE, 576), torch.nan, dtype=getattr(torch, dtype), device=device)
        self.pool, self.cache = pool, distributed.SpreadCache(cupymla.PagedCache.from_rows(pool), group)
        self.manager, self.rows, self.tolerance = distributed.SpreadManager(self.cache), {}, TOLERANCE[dtype]
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.pool)

    def advance(self, counts, **keywords):
        step, rows = self.manager.advance(counts, **keywords), self.random(sum(counts.values()), 576)
        self.cache.write(rows[:, :512], rows[:, 512:], step.slots[: len(rows)])
        for (key, count), new in zip(counts.items(), rows.split(list(counts.values())), strict=True):
            kept = self.rows.get(key, np.zeros((0, 576)))[: self.manager.length(key) - count]
            self.rows[key] = np.concatenate([kept, get(new)])
        return step

    def decode(self, q, step, **keywords):
        keywords = {"scale": SCALE, "cu_q_lens": step.cu_q_lens, "tree_mask": step.tree_mask, **keywords}
        return distributed.decode(q[..., :512], q[..., 512:], self.cache, step.block_table, step.seq_lens, **keywords)

    def assert_right(self, result, q, counts, causal=True, masks=None):
        out, lse, start = np.zeros((len(q), HEADS, 512)), np.full((len(q), HEADS), -np.inf), 0
        for key, count in counts.items():
            own, rows, start = slice(start, start + count), self.rows[key], start + count
            visible = visibility(count, len(rows), causal, None if masks is None else masks[own])
            out[own], lse[own] = attend(get(q)[own], rows, 512, SCALE, visible)
        assert result[0].dtype == q.dtype and result[0].device == q.device
        assert_close(result[0], out, self.tolerance)
        assert_close(result[1], lse, 2e-4, 1e-6)
        return get(result[0])

    def check(self, counts, padding=0, parents=None, on_host=False, **keywords):
        step, q = self.advance(counts, parents=parents), self.random(sum(counts.values()) + padding, HEADS, 576)
        result = self.decode(q, step.host if on_host else step, **keywords)
        return self.assert_right(result, q, counts, keywords.get("causal", True), step.host.tree_mask)


def a_rank_with_no_token(device):
    sequences = Sequences(device)
    out = sequences.check({"a": 3})
    assert sequences.pool.isnan().all() == (dist.get_rank() > 0)
    return out


def decoding_across_pages(device):
    sequences = Sequences(device)
    sequences.advance({"a": 5, "b": 29, "c": 100})
    return [sequences.check({"a": 1, "b": 1, "c": 1}, cu_q_lens=None) for _ in range(5)]


def several_new_tokens(device):
    sequences = Sequences(device, "float32" if device == "cpu" else "bfloat16")
    return [
        sequences.check({"a": 5, "b": 64, "c": 0}, padding=3),
        sequences.check({"a": 13, "b": 13}, cu_q_lens=None),
        sequences.check({"b": 150, "c": 0, "a": 1, "d": 70}, padding=70),
        sequences.check({"a": 65, "c": 65}, cu_q_lens=None),
        sequences.check({"d": 70, "a": 9}, on_host=True),
        sequences.check({"a": 20, "e": 2}, causal=False),
    ]


def more_queries_than_keys(device):
    sequences, outs = Sequences(device), []
    step = sequences.advance({"a": 11})
    for count in (30, 100):
        q = sequences.random(count, HEADS, 576)
        outs.append(sequences.assert_right(sequences.decode(q, step, cu_q_lens=None), q, {"a": count}))
    return outs


def trees(device):
    sequences, rng = Sequences(device), np.random.default_rng(1)
    sequences.advance({"a": 21})
    parents = [[int(rng.integers(-1, index)) for index in range(count)] for count in (64, 12)]
    with pytest.raises(NotImplementedError, match="between ranks"):
        sequences.manager.keep("a", [0])
    return sequences.check({"a": 64, "b": 12}, parents=parents)


def forks_and_roll_backs(device):
    sequences = Sequences(device, pages=12)
    manager = sequences.manager
    sequences.advance({"a": 11})  # rank 0's page is full, and rank 1's is not
    manager.fork("a", "b")
    sequences.rows["b"] = sequences.rows["a"]
    outs = [sequences.check({"a": 4, "b": 30})]
    manager.truncate("b", 13)
    outs.append(sequences.check({"a": 1, "b": 2}))
    with pytest.raises(cupymla.OutOfPages):  # on every rank
        manager.advance({"c": manager.free_pages * sequences.cache.page_size + 1})
    manager.free("a")
    manager.free("b")
    assert manager.free_pages == 12
    return outs


def who_holds_what(device):
    sequences, rank, ranks = Sequences(device), dist.get_rank(), dist.get_world_size()
    cache, step = sequences.cache, sequences.advance({"a": 0, "b": 75})
    holders = np.arange(75) // PAGE % ranks
    assert cache.rank_of(74) == holders[74]
    for tokens in (step.positions, step.slots, step.host.slots):
        assert_close(cache.rank_of(tokens), holders)
    slots = cache.local_slots(step.slots)
    assert_close(slots >= 0, holders == rank)
    assert_close(cache.held(step.seq_lens), [0, (holders == rank).sum()])
    assert_close(cache.local.read(slots)[0], sequences.rows["b"][:, :512] * (holders == rank)[:, None])
    assert (~sequences.pool.isnan()).sum() == 576 * (holders == rank).sum()
    assert_close(cache.local_slots([-1, -PAGE * ranks]), -1)


def groups_of_their_own(device):
    groups = [
        dist.new_group(list(range(dist.get_world_size()))[first::2]) for first in range(min(dist.get_world_size(), 2))
    ]
    out = Sequences(device, group=groups[dist.get_rank() % 2]).check({"a": 30})
    if len(groups) > 1:
        with pytest.raises(ValueError, match="group: expected one that has this process"):
            Sequences(device, group=groups[1 - dist.get_rank() % 2])
    return out.shape


def merging_empty_states(device):
    """Token 0 has no key anywhere, and token 1 has them on the last rank alone."""
    last = dist.get_rank() == dist.get_world_size() - 1
    out = torch.tensor([torch.nan, 3 if last else torch.nan, dist.get_rank()], device=device).view(3, 1, 1)
    lse = torch.tensor([-torch.inf, 500 if last else -torch.inf, 0], device=device).view(3, 1)
    merged, total = distributed.merge_ranks(out, lse)
    assert_close(merged.ravel(), [0, 3, (dist.get_world_size() - 1) / 2], 1e-6)
    assert_close(total.ravel(), [-np.inf, 500, np.log(dist.get_world_size())], 1e-6)


def bad_input_raises_on_every_rank(device):
    sequences = Sequences(device)
    cache, q = sequences.cache, sequences.random(1, HEADS, 576)
    for error, message, given, table, length in [
        (ValueError, "seq_lens: expected values from 0", cache, [[0]], cache.page_size + 1),
        (ValueError, "block_table: expected pages from 0 to 127", cache, [[128]], 1),
        (TypeError, "cache: expected a SpreadCache", cache.local, [[0]], 1),
    ]:
        with pytest.raises(error, match=message):
            distributed.decode(q[..., :512], q[..., 512:], given, table, [length], scale=1)
    with pytest.raises(ValueError, match="slots: expected values under"):
        cache.write(q[:, 0, :512], q[:, 0, 512:], [128 * cache.page_size])
    with pytest.raises(TypeError, match="cache: expected a PagedCache"):
        cupymla.decode(q[..., :512], q[..., 512:], cache, [[0]], [1], scale=1)


def a_fixed_step(device):
    """Over NCCL, as a replayed graph."""
    sequences = Sequences(device)
    step, q = sequences.manager.fixed_step(3, 70, 200), sequences.random(70, HEADS, 576)
    sequences.decode(q, step)
    if captured := dist.get_backend() == "nccl":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = sequences.decode(q, step)
    for counts in ({"a": 60, "b": 10}, {"b": 9, "a": 1}):
        sequences.advance(counts, into=step)
        if captured:
            graph.replay()
        sequences.assert_right(result if captured else sequences.decode(q, step), q, counts)


SCENARIOS = [
    a_rank_with_no_token,
    decoding_across_pages,
    several_new_tokens,
    more_queries_than_keys,
    trees,
    forks_and_roll_backs,
    who_holds_what,
    groups_of_their_own,
    merging_empty_states,
    bad_input_raises_on_every_rank,
    a_fixed_step,
]


def sharded(device, folder, numbers, dtype, turns):
    """The heads of this rank, the bytes that it keeps of one matrix, and each layer's outputs for each turn."""
    layers = [
        distributed.ShardedLayer.from_pretrained(folder, number, dtype=dtype, device=device) for number in numbers
    ]
    caches = [layer.new_cache(16, 16) for layer in layers]
    manager, outs = cupymla.BlockManager(*caches), []
    for turn in turns:
        x, selection = torch.from_numpy(np.concatenate(list(turn.values()))).to(device, getattr(torch, dtype)), None
        step = manager.advance({key: len(each) for key, each in turn.items()})
        for layer, cache in zip(layers, caches, strict=True):
            if len(layers) > 1:
                out, selection = layer(x, cache, step, selection=selection, return_selection=True)
            outs.append(get(out if len(layers) > 1 else layer(x, cache, step)))
    owner = layers[0]._attention._w_uv.owner
    return layers[0].heads, (owner if owner.base is None else owner.base).nbytes, outs


def main(folder, device, backend):
    torch.set_num_threads(1)
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=120))
    work = {scenario.__name__: (scenario, ()) for scenario in SCENARIOS}
    work |= {name: (sharded, each) for name, each in pickle.loads(Path(folder, "layers.pickle").read_bytes()).items()}
    results = {name: function(device, *arguments) for name, (function, arguments) in work.items()}
    Path(folder, f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
