"""Holds the README and the docs to the code: runs their examples and commands, and checks signatures and links.

The Python blocks of one page continue each other. A `signature` block is compared with the code in full, and a `text`
block holds formulas, or calls that cannot run alone.
"""

import configparser
import fnmatch
import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

import cupymla
from tests import pages
from tests.pages import PAGES, ROOT, blocks, read

CHAT_MODEL = ".cache/SmolLM2-135M-Instruct-MLA"
LONG = {f"scripts/{name}" for name in ("benchmark", "chat", "differential", "endurance", "perplexity", "sanitize")}
"""They need a GPU for a minute or more, or a download. Other tests run slices of their work."""


def commands(page):
    lines = "".join(blocks(read(page), "sh")).replace("\\\n", " ").replace("&&", "\n").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run(words):
    """As a user would in the checkout, but with this interpreter, so that nothing is installed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUPYMLA_PYTHON": sys.executable, "PYTHONPATH": path}
    program = {"python": [sys.executable], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
    words = [*program.get(words[0], words[:1]), *words[1:]]
    done = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_of_a_kind_that_is_tested(page):
    text = read(page)
    assert blocks(text) == blocks(text, "python|sh|signature|text")
    assert 2 * len(blocks(text)) == text.count("```")


@pytest.fixture(scope="module")
def after_chat(tmp_path_factory):
    """A folder as `scripts/chat` leaves a clone, but with a small random model, so that nothing is downloaded."""
    torch, transformers, tokenizers = map(pytest.importorskip, ("torch", "transformers", "tokenizers"))
    assert f"model={CHAT_MODEL}\n" in read(ROOT / "scripts" / "chat")
    folder = tmp_path_factory.mktemp("clone")
    config = transformers.DeepseekV3Config(
        vocab_size=32, hidden_size=64, intermediate_size=32, q_lora_rank=None, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, eos_token_id=None,
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / CHAT_MODEL)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(32)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}")
    tokenizer.save_pretrained(folder / CHAT_MODEL)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(read(page), "python")], ids=lambda page: page.name)
def test_examples(place, page, request, monkeypatch):
    program = "\n".join(blocks(read(page), "python"))
    for library in re.findall(r"(?m)^(?:import|from) (torch|jax|transformers)\b", program):
        pytest.importorskip(library)
    if CHAT_MODEL in program:
        monkeypatch.chdir(request.getfixturevalue("after_chat"))
    if place.on_gpu:
        program = program.replace('xp, device = np, "cpu"', 'import cupy\nxp, device = cupy, "cuda"')
        program = program.replace('\ndevice = "cpu"', '\ndevice = "cuda"')
    names = {}
    exec(compile(program, page.name, "exec"), names)
    assert names["device"] == place.device


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_commands(words):
    """Each is run, but for those that install, download or take long, which are checked in a cheaper way."""
    program, *arguments = words
    if program == "pip":  # test_cli.py really installs the package
        setup = configparser.ConfigParser()
        setup.read(ROOT / "setup.cfg")
        assert arguments[0] in ("install", "download")
        for wanted in (each for each in arguments[1:] if not each.startswith("-")):
            wanted = Requirement(re.sub(r"^\.", "cupymla", wanted))
            assert wanted.name != "cupymla" or wanted.extras <= {*setup["options.extras_require"]}
    elif program == "unzip":  # of a download
        downloads = [each[-1] for page in PAGES for each in commands(page) if each[:2] == ["pip", "download"]]
        names = [f"{each.replace('==', '-')}-py3-none-any.whl" for each in downloads]
        assert any(fnmatch.filter(names, each) for each in arguments)
    elif program == "vllm":  # which tests/vllm runs under this name
        assert f'"{arguments[arguments.index("--attention-backend") + 1]}"' in read(ROOT / "_cupymla_vllm.py")
    elif program == "scripts/test":  # which would run this test
        assert "test_commands" in run([*words, "--collect-only", "-q", __file__])
    elif program in LONG or "generate" in arguments or "examples/convert_to_mla.py" in arguments:
        pytest.importorskip("rich" if program == "scripts/benchmark" else "transformers")
        known = run([*(words if program == "python" else [program]), "--help"])
        assert [
            each for each in arguments if each.startswith("--") and each not in re.findall(r"--[\w-]+", known)
        ] == []
    else:
        run(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_signatures_and_calls_are_those_of_the_code(page):
    assert pages.signature_faults(read(page)) + pages.call_faults(read(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert pages.link_faults(read(page), page) == []


def documented():
    return dict(each for page in PAGES for each in pages.signatures(read(page)))


def test_every_public_name_is_documented():
    text = "".join(map(read, PAGES))
    assert [name for name in cupymla.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_every_public_function_and_method_has_a_signature():
    wanted = [name for name in cupymla.__all__ if inspect.isfunction(getattr(cupymla, name))]
    for name, kind in (("cache", cupymla.PagedCache), ("manager", cupymla.BlockManager), ("layer", cupymla.MLALayer)):
        for member, value in inspect.getmembers(kind, inspect.isroutine):
            if not member.startswith("_"):
                wanted.append(f"{kind.__name__ if inspect.ismethod(value) else name}.{member}")
    for adapter in filter(pages.is_installed, ("hf", "flash_mla", "jax_ops", "distributed")):
        names = [f"{adapter}.{name}" for name in importlib.import_module(f"cupymla.{adapter}").__all__]
        wanted += [name for name in names if inspect.isfunction(pages.resolve(name))]
    assert sorted({*wanted} - {*documented()}) == []


def test_the_torch_operators_have_the_signatures_of_the_plain_calls():
    """The docs say so, and do not repeat them."""
    pytest.importorskip("torch")
    torch_ops, plain = importlib.import_module("cupymla.torch_ops"), documented()
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|.*", read(ROOT / "docs" / "frameworks.md"))))
    assert {*listed} - {"write"} == {*torch_ops.__all__}
    pairs = {name: name for name in listed if inspect.isfunction(getattr(torch_ops, name, None))}
    pairs |= {"PagedCache.write": "cache.write", "MLALayer.__call__": "layer"}
    faults = [pages.signature_fault(f"torch_ops.{name}", plain[source]) for name, source in pairs.items()]
    assert [fault for fault in faults if fault] == []


def planted(check, page, right, wrong):
    """The faults that `check` finds in a copy of the page with one change, and not in the page itself."""
    text = read(ROOT / page)
    assert right in text
    return sorted({*check(text.replace(right, wrong, 1))} - {*check(text)})


@pytest.mark.parametrize(
    ("page", "name", "right", "wrong"),
    [
        ("operations", "decode", ", sinks=None, window=None,\n", ", sinks=None,\n"),
        ("operations", "decode", "prefix_groups=None)", "prefix_groups=None, softcap=None)"),
        ("operations", "decode", "block_table, seq_lens, *", "seq_lens, block_table, *"),
        ("operations", "decode", "causal=True, tree_mask=None", "tree_mask=None, causal=True"),
        ("operations", "decode", "seq_lens, *, scale,", "seq_lens, scale, *,"),
        ("operations", "decode", "*, scale,", "*, scale=1.0,"),
        ("operations", "decode", "causal=True", "causal=False"),
        ("operations", "decode", "shared_prefix=0", "shared_prefix=False"),
        ("operations", "plan_chunk", "plan_chunks(cached_lens", "plan_chunk(cached_lens"),
        ("operations", "ChunkPlan", "(cu_lens, offsets, ops,", "(offsets, cu_lens, ops,"),
        ("sampling", "softmax", "logits, temperature=1.0, *,", "logits, *, temperature=1.0,"),
        ("cache", "PagedCache", 'format="bfloat16"', 'format="float16"'),
        ("cache", "cache.read", "cache.read(slots, *, dtype=None)", "cache.read(slots, *, dtype)"),
        ("cache", "manager.fork", "fork(parent, child)", "fork(child, parent)"),
        ("cache", "BlockManager", "BlockManager(*caches)", "BlockManager(caches)"),
        ("layers", "MLALayer.from_pretrained", "layer=0", "layer=1"),
        ("layers", "layer", "step, *, selection=None", "step, selection=None"),
        ("transformers", "hf.patch", "model, *, format=None", "model"),
        ("frameworks", "jax_ops.attention", "causal=True) ->", "causal=True, out=None) ->"),
        ("distributed", "distributed.SpreadCache.held", "held(lengths)", "held(lens)"),
    ],
)
def test_a_wrong_signature_is_found(page, name, right, wrong):
    if not pages.is_installed(name):
        pytest.skip(f"needs the library of {name}")
    (fault,) = planted(pages.signature_faults, f"docs/{page}.md", right, wrong)
    assert re.match(rf"{name}[( ]", fault)


@pytest.mark.parametrize(
    ("page", "right", "wrong"),
    [
        ("sparse", "step, return_selection=True)", "step, selected=True)"),
        ("migrating", 'k_cache, format="fp8_grouped")', 'k_cache, "fp8_grouped")'),
    ],
)
def test_a_wrong_call_is_found(page, right, wrong):
    (fault,) = planted(pages.call_faults, f"docs/{page}.md", right, wrong)
    assert wrong in fault


@pytest.mark.parametrize(
    ("page", "right", "wrong", "fault"),
    [
        ("README.md", "#where-we-lose", "#where-we-win", "docs/performance.md#where-we-win: no such heading"),
        ("README.md", "(docs/sparse.md)", "(sparse.md)", "sparse.md: no such file"),
        ("docs/concepts.md", "(concepts.svg)", "(concepts.png)", "concepts.png: no such file"),
        ("docs/cache.md", "## Formats\n", "## Row formats\n", "#formats: no such heading"),
    ],
)
def test_a_wrong_link_is_found(page, right, wrong, fault):
    assert planted(lambda text: pages.link_faults(text, ROOT / page), page, right, wrong) == [fault]
