"""The folders are the architecture: imports run one way, and adapters keep out of other modules' private fields."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "cupymla"
ADAPTERS = {"hf", "vllm", "flash_mla", "torch_ops", "jax_ops", "distributed"}
LEVELS = [{"__main__"}, {"cli"}, ADAPTERS, {"__init__"}, {"models"}, {"layers"}, {"ops"}, {"kvcache"}]
LEVELS += [{"reference", "cuda"}, {"specs"}, {"runtime"}]
"""A part imports only itself and those of later levels."""
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}
MODULES = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py"))}


def imported_parts(path, text):
    for node in ast.walk(ast.parse(text)):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            package = ".".join(["cupymla", *path.parts[:-1]])
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{each.name}" for each in node.names]
        for top, part, *_ in (f"{name}.".split(".") for name in names):
            if top == "cupymla":
                yield part if part in LEVEL else "__init__"


def upward_imports(path, text):
    own = path.parts[0].removesuffix(".py")
    return {part for part in imported_parts(path, text) if part != own and LEVEL[part] <= LEVEL[own]}


def test_imports_run_down():
    assert {path.parts[0].removesuffix(".py") for path in MODULES} == set(LEVEL)
    assert {str(path): found for path, text in MODULES.items() if (found := upward_imports(path, text))} == {}


@pytest.mark.parametrize(
    ("path", "line", "part"),
    [
        ("cuda/decode.py", "from ..reference import decode", "reference"),
        ("cuda/jit/loader.py", "from ... import ops", "ops"),
        ("specs/pool.py", "def late():\n    import cupymla.kvcache.cache", "kvcache"),
        ("ops/decode.py", "from cupymla import MLALayer", "__init__"),
        ("hf/cache.py", "from ..torch_ops.cache import shown", "torch_ops"),
    ],
)
def test_an_import_that_runs_up_is_found(path, line, part):
    assert upward_imports(Path(path), line) == {part}


def test_an_adapter_writes_no_private_field_but_its_own():
    def own(node):
        return isinstance(node.value, ast.Name) and node.value.id == "self"

    written = [
        f"{path}: {ast.unparse(node)}"
        for path, text in MODULES.items()
        for node in ast.walk(ast.parse(text))
        if path.parts[0] in ADAPTERS and isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr.startswith("_") and not own(node)
    ]
    assert written == [
        "hf/continuous.py: text._attn_implementation",  # of a copy; the public setter takes only registered names
        "hf/continuous.py: value.model_runner.__class__",  # transformers has no hook that runs before a graph's replay
        "hf/continuous.py: manager.__class__",
        "hf/model.py: module._old_forward",  # which is how accelerate's hooks call a module
        "vllm/dense_layer.py: module.__class__",  # a back end has no other way to give a layer a prolog or an indexer
        "vllm/sparse_layer.py: layer.__class__",
        "vllm/sparse_layer.py: layer.indexer.k_cache.__class__",
    ]
