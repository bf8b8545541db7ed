"""The example of a serving loop."""

import ast
import dataclasses
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest

import cupymla
from cupymla import BlockManager, OutOfPages
from tests.support import get

PATH = Path(__file__).parents[2] / "examples" / "serving.py"
_spec = importlib.util.spec_from_file_location("serving", PATH)
serving = sys.modules["serving"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(serving)


def serve(model, system_prompt, requests, pages):
    server = serving.Server(model, system_prompt, pages)
    for request in requests:
        server.submit(request)
        server.step()
    server.run()
    server.close()
    assert server.manager.free_pages == pages
    return server


def likeliest(model, tokens):
    """After each token, from one pass over all of them: no batch, fork, chunk or draft."""
    caches = [layer.new_cache(8) for layer in model.layers]
    return get(model(tokens, caches, BlockManager(*caches).advance({0: len(tokens)}))).argmax(1).tolist()


def test_each_request_gets_the_tokens_that_it_gets_alone(place):
    model, (system_prompt, requests) = serving.Model(place.device), serving.workload()
    assert serve(model, system_prompt, requests, 22).counts["pre-emptions"]
    for request in requests:
        alone = dataclasses.replace(request, output=[])
        assert not serve(model, system_prompt, [alone], 22).counts["pre-emptions"]
        assert request.output == alone.output and len(request.output) == request.max_tokens
        greedy = likeliest(model, system_prompt + request.prompt + request.output[:-1])[-request.max_tokens :]
        assert (request.output == greedy) == (request.temperature == 0)

    request = requests[1]  # the tokens do depend on the rows that were forked
    assert likeliest(model, request.prompt + request.output[:-1])[-request.max_tokens :] != request.output


def test_every_feature_occurs():
    """As the block manager sees it."""
    (system_prompt, requests), steps, refused, cuts = serving.workload(), [], [], []

    class Watched(BlockManager):
        def advance(self, new_tokens):
            outputs = {request: len(request.output) for request in new_tokens if request != serving.SYSTEM}
            try:
                step = super().advance(new_tokens)
            except OutOfPages:
                refused.append(outputs)
                raise
            steps.append((new_tokens, outputs, step.shared_prefix))
            return step

        def truncate(self, seq_id, length):
            cuts.extend([self.length(seq_id) - length] if length else [])
            super().truncate(seq_id, length)

    with mock.patch.object(cupymla, "BlockManager", Watched):
        serve(serving.Model("cpu"), system_prompt, requests, 22)
    assert steps[0][0] == {serving.SYSTEM: len(system_prompt)}
    verified, steps = 1 + serving.DRAFTS, steps[1:]
    assert max(len(counts) for counts, *_ in steps) == serving.BATCH
    assert any(max(outputs.values()) > 0 == min(outputs.values()) for _, outputs, _ in steps), "a late arrival"
    assert any({verified, serving.CHUNK} <= {*counts.values()} for counts, *_ in steps), "a chunk beside drafts"
    assert sum(counts.get(requests[1], 0) > verified for counts, *_ in steps) >= 3, "a prompt in several chunks"
    assert {prefix for counts, _, prefix in steps if len(counts) > 1} == {32}, "the system prompt's whole pages"
    assert {*cuts} == {*range(verified)}, "from none to all of the drafts are rolled back"
    assert refused and any(
        n > verified and outputs[each] for counts, outputs, _ in steps for each, n in counts.items()
    ), "a request that had begun its output is pre-empted, and reads it again"


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(OutOfPages):
        serve(serving.Model("cpu"), [1, 2], [serving.Request([3] * 100, 5)], 4)


def test_it_uses_only_public_names():
    nodes = list(ast.walk(ast.parse(PATH.read_text(encoding="utf-8"))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {node.attr for node in attributes if getattr(node.value, "id", "") == "cupymla"} <= {*cupymla.__all__}
    assert not [node.attr for node in attributes if node.attr.startswith("_")]
    assert not [node for node in nodes if isinstance(node, ast.ImportFrom) and "cupymla" in node.module]
