"""Lists cupymla's public interface, reaching it by public names only.

released.txt is this file's output when it is run in a checkout of the released commit:

    PYTHONPATH=. python PATH/TO/tests/interface.py
"""

import ast
import importlib
import inspect
import os
import re
import subprocess
import sys
import textwrap

MODULES = "cupymla", "cupymla.hf", "cupymla.torch_ops", "cupymla.jax_ops", "cupymla.distributed"
COMMANDS = (
    "python -m cupymla",
    "python -m cupymla demo",
    "python -m cupymla doctor",
    "python examples/serving.py",
    "scripts/benchmark",
    "scripts/differential",
    "scripts/endurance",
    "scripts/sanitize",
)
PROTOCOLS = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__"}


def signature(function):
    """As source, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _assigned(kind):
    """The attributes that a class's methods give its instances."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stored = (each for each in nodes if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))
    return {each.attr for each in stored if ast.unparse(each.value) == "self"}


def members(kind):
    """Methods with their signatures, less `self`; properties and fields with none."""
    ours = [each for each in kind.__mro__ if each.__module__.split(".")[0] == "cupymla"]
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each), *_assigned(each))}
    found = {}
    for name in sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS):
        member = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(member):
            found[name] = signature(member.__get__(kind))
        else:
            found[name] = signature(getattr(kind, name)) if isinstance(member, classmethod | staticmethod) else ""
    return found


def names(module_name):
    """Each dotted name, with its signature if it is for users to call, and "" otherwise."""
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{module_name}.{name}"
        kind = value if inspect.isclass(value) else type(value)
        is_private = kind is value and (kind.__init__.__doc__ or "").startswith("Not public")
        found[path] = signature(value) if callable(value) and not (is_private or issubclass(kind, Exception)) else ""
        found |= {f"{path}.{member}": each for member, each in members(kind).items()}
    return found


def usage(command, root):
    """From its --help, on one line."""
    words = [sys.executable if word == "python" else word for word in command.split()]
    environment = {**os.environ, "CUPYMLA_PYTHON": sys.executable, "PYTHONPATH": str(root), "NO_COLOR": "1"}
    done = subprocess.run([*words, "--help"], cwd=root, env=environment, capture_output=True, text=True, check=True)
    return " ".join(done.stdout.split("\n\n")[0].split())


def flags(usage):
    """Each flag, and each with each of its choices."""
    found = []
    for flag, choices in re.findall(r"(?<![\w-])(--[\w-]+)(?: \{(.*?)\})?", usage):
        found += [flag, *(f"{flag} {choice}" for choice in choices.split(",") if choice)]
    return found


if __name__ == "__main__":
    for module_name in MODULES:
        print(*(name + each for name, each in names(module_name).items()), sep="\n")
    for command in COMMANDS:
        print(*(f"{command}: {flag}" for flag in ["--help", *flags(usage(command, os.getcwd()))]), sep="\n")
