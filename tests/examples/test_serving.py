"""The example of a serving loop. test_conversion.py runs it on the trained model."""

import ast
import dataclasses
import importlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.special import log_softmax

import cupymla
from cupymla import BlockManager, OutOfPages
from tests.support import assert_close, get

FOLDER = Path(__file__).parents[2] / "examples"
with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
    serving = importlib.import_module("serving")
PAGES = 18


def serve(model, requests, pages=PAGES):
    server = serving.Server(model, pages)
    for request in requests:
        server.waiting.append(request)
        server.step()
    server.run()
    assert server.manager.free_pages == pages
    return server


def plain_logits(model, request):
    """For each token of the output, from one pass over all: no batch, hit, chunk or draft."""
    tokens, caches = request.tokens[:-1], model.new_caches(16, 16)
    return get(model(tokens, caches, BlockManager(*caches).advance({0: len(tokens)})))[-len(request.output) :]


def greedy(logits, request):
    for index, row in enumerate(logits.astype(np.float64)):
        seen, counts = (
            [*{*request.prompt, *request.output[:index]}],
            np.bincount(np.int64(request.output[:index]), None, len(row)),
        )
        row[seen] *= request.repetition_penalty ** -np.sign(row[seen])
        yield int((row - request.frequency_penalty * counts).argmax())


def test_each_request_gets_the_tokens_that_it_gets_alone(place):
    requests = serving.workload(model := serving.Random(place.device))
    assert serve(model, requests).counts["pre-emptions"]
    for request in requests:
        alone = dataclasses.replace(request, output=[], logprobs=[])
        assert not serve(model, [alone]).counts["pre-emptions"] and len(request.output) == request.max_tokens
        assert (request.output == alone.output) == (request.temperature == 0 or request.seed is not None)
        logits = plain_logits(model, request)
        assert (request.output == list(greedy(logits, request))) == (request.temperature == 0)
        assert_close(np.array(request.logprobs), log_softmax(logits, 1)[range(len(logits)), request.output], 2e-3)
        assert not {*request.logit_bias} & {*request.output}


def test_every_feature_occurs():
    """As the block manager sees it."""
    requests, steps, computed = serving.workload(model := serving.Random("cpu")), [], {}

    class Watched(BlockManager):
        def advance(self, new_tokens):
            step = super().advance(new_tokens)
            steps.append((new_tokens, step.shared_prefix))
            for request, count in new_tokens.items():
                computed[request] = computed.get(request, 0) + (count > 1 + serving.DRAFTS) * count
            return step

    with mock.patch.object(cupymla, "BlockManager", Watched):
        server = serve(model, requests)
    assert max(len(counts) for counts, _ in steps) >= 3
    assert any(min(counts.values()) <= 4 < max(counts.values()) for counts, _ in steps), "a chunk beside drafts"
    assert {prefix for counts, prefix in steps if len(counts) > 1} >= {80}, "the system prompt's whole pages"
    assert computed[requests[0]] == len(requests[0].prompt) - 1 > serving.CHUNK
    assert all(computed[each] == len(each.prompt) - 81 for each in requests[1:]), "nothing is computed twice"
    assert min(server.counts[name] for name in ("pre-emptions", "drafts kept", "drafts rolled back")) > 0

    finished = max(requests, key=lambda request: max(at for at, (counts, _) in enumerate(steps) if request in counts))
    assert server.manager.match("next turn", [*finished.tokens, 1]) == (len(finished.tokens) - 1) // 16 * 16


def test_requests_have_drafts_of_unequal_number_and_stop_at_the_end_token():
    model = serving.Random("cpu")
    assert [len(serving.with_drafts(each)) for each in ([1, 2, 3], [1, 2, 1])] == [1, 4]
    together, alone = ([serving.Request(prompt, 12) for prompt in ([1, 2, 3], [1, 2, 1] * 3)] for _ in range(2))
    serve(model, together)
    model.end = together[1].output[7]
    for request, whole in zip(alone, together, strict=True):
        serve(model, [request])
        assert request.output == whole.output[: [*whole.output, model.end].index(model.end) + 1]


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(OutOfPages):
        serve(serving.Random("cpu"), [serving.Request([3] * 100, 5)], 4)


@pytest.mark.parametrize("file", ["serving.py", "serving_models.py"])
def test_it_uses_only_public_names(file):
    nodes = list(ast.walk(ast.parse((FOLDER / file).read_text(encoding="utf-8"))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {node.attr for node in attributes if getattr(node.value, "id", "") == "cupymla"} <= {*cupymla.__all__}
    assert not [node.attr for node in attributes if node.attr.startswith("_")]
    assert {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "cupymla" in node.module} <= {
        "cupymla"
    }
