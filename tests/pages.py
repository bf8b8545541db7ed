"""Reads the README and the docs, and finds what is wrong in their signatures, calls and links.

Each check takes a page's text and returns a list of faults, so that a test can also hand it a damaged copy.
"""

import ast
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ADAPTERS = {"hf": "transformers", "flash_mla": "torch", "torch_ops": "torch", "jax_ops": "jax", "distributed": "torch"}
"""Each with the library that it needs."""
_INSTANCES = {"cache": "PagedCache", "manager": "BlockManager", "layer": "MLALayer", "state": "SequenceState"}
_FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(text, language=r"\w*"):
    return [body for kind, body in _FENCE.findall(text) if re.fullmatch(language, kind)]


def prose(text):
    return _FENCE.sub("", text)


def is_installed(name):
    """Whether the library is there that this dotted name's adapter needs, if it is an adapter's."""
    library = ADAPTERS.get(name.split(".")[0])
    return not library or importlib.util.find_spec(library) is not None


def resolve(name):
    """What the docs mean by `decode`, `cache.write`, `layer` or `hf.patch`. A method comes bound, so without `self`."""
    first, *rest = ("layer.__call__" if name == "layer" else name.removeprefix("cupymla.")).split(".")
    if first in ADAPTERS:
        found = importlib.import_module(f"cupymla.{first}")
    else:
        package, first = importlib.import_module("cupymla"), _INSTANCES.get(first, first) if rest else first
        found = getattr(package, first) if first in package.__all__ else None
    for part in rest:
        is_method = inspect.isclass(found) and inspect.isfunction(inspect.getattr_static(found, part, None))
        found = getattr(found, part).__get__(found) if is_method else getattr(found, part, None)
    return found


def parameters(function):
    """As source, without annotations. So order, kinds and defaults all count, and 1 differs from 1.0 and True."""
    found = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in found]))


def signatures(text):
    """(name, parameters) of each entry of the `signature` blocks, and of each named tuple that one returns."""
    found = []
    for entry in re.split(r"\n(?=\S)", "".join(blocks(text, "signature")).strip()):
        for part in filter(None, " ".join(entry.split()).split(" -> ")):
            if match := re.fullmatch(r"([\w.]+)(\(.*\))", part):
                found.append(match.groups())
            elif entry.startswith(part.split()[0]):
                raise ValueError(f"not a signature: {entry}")
    return found


def signature_fault(name, documented):
    function, names = resolve(name), {}
    if not callable(function):
        return f"{name} does not exist"
    try:
        exec(f"def stub{documented}: pass", names)
    except (SyntaxError, NameError) as error:
        return f"{name}{documented}: {error}"
    if parameters(names["stub"]) != parameters(function):
        return f"{name}{documented} should be {name}{parameters(function)}"
    return None


def signature_faults(text):
    faults = (signature_fault(name, documented) for name, documented in signatures(text) if is_installed(name))
    return [fault for fault in faults if fault]


def call_faults(text):
    """Calls that are shown but not run, in `text` blocks or in backticks, must fit the function that they name."""
    faults = []
    for snippet in (*"".join(blocks(text, "text")).splitlines(), *re.findall(r"`([^`]+)`", prose(text))):
        try:
            calls = [node for node in ast.walk(ast.parse(snippet)) if isinstance(node, ast.Call)]
        except SyntaxError:  # a formula
            continue
        for call in calls:
            name = ast.unparse(call.func)
            if is_installed(name) and callable(function := resolve(name)):
                try:
                    inspect.signature(function).bind_partial(*call.args, **{each.arg: 0 for each in call.keywords})
                except TypeError as error:
                    faults.append(f"{snippet}: {error}")
    return faults


def anchors(text):
    """Those that GitHub makes of the headings."""
    made = []
    for heading in re.findall(r"(?m)^#+ (.+)$", prose(text)):
        slug = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        made.append(next(each for each in (slug, *(f"{slug}-{n}" for n in range(1, 99))) if each not in made))
    return made


def link_faults(text, page):
    faults = []
    for link in re.findall(r"\]\(([^):]+)\)", prose(text)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            faults.append(f"{link}: no such file")
        elif anchor and anchor not in anchors(read(target) if path else text):
            faults.append(f"{link}: no such heading")
    return faults
