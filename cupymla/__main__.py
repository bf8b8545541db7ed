"""The command line."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence

from . import __version__
from .cli import demo, doctor, errors
from .specs import checks
from .specs.formats import WITH_ROPE

_DEVICE = '"cpu", "cuda" or "cuda:N" (default: the GPU if there is one)'


def _parser() -> argparse.ArgumentParser:
    parser = errors.Parser(prog=errors.PROGRAM, description="Multi-head Latent Attention runtime.")
    parser.add_argument("--version", action="version", version=f"cupymla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("demo", help="run a layer on prompts and decoding steps, check the result and time it")
    run.add_argument("--device", help=_DEVICE)
    run.add_argument("--format", choices=WITH_ROPE, help="of the cache (default: the layer's dtype)")
    run.add_argument("--model", metavar="PATH_OR_ID", help="a checkpoint's folder or hub id (default: random weights)")
    run.add_argument("--layer", type=int, default=0, help="of that checkpoint (default: %(default)s)")
    run.add_argument("--heads", type=int, help="of the random layer (default: 128 on a GPU, as in DeepSeek-V3, or 16)")

    run = commands.add_parser("generate", help="stream a transformers model's answer, with its attention patched")
    run.add_argument("--model", metavar="PATH_OR_ID", required=True, help="a checkpoint's folder or hub id")
    run.add_argument("--prompt", metavar="TEXT", required=True, help="a user's turn, or text for a base model")
    run.add_argument("--device", help=_DEVICE)
    run.add_argument("--format", choices=WITH_ROPE, help="of the cache (default: the model's dtype)")
    run.add_argument("--max-new-tokens", metavar="N", type=int, default=256, help="(default: %(default)s)")

    commands.add_parser("doctor", help="say what was found, and how to mend what is missing")
    return parser


def _generate(arguments: argparse.Namespace) -> int:
    """Checks what it can before the slow import of torch."""
    checks.count(arguments.max_new_tokens, "--max-new-tokens", 1)
    if not arguments.prompt.strip():
        raise ValueError(f"--prompt: expected some text, got {arguments.prompt!r}")
    for library in ("torch", "transformers"):
        if not importlib.util.find_spec(library):
            raise ValueError(f'generate needs {library}: in the clone, run pip install ".[hf]"')
    from .cli import generate

    return generate.main(
        arguments.model, arguments.prompt, arguments.device, arguments.format, arguments.max_new_tokens
    )


def main(argv: Sequence[str] | None = None) -> int:
    with errors.in_one_line():
        arguments = _parser().parse_args(argv)
        if arguments.command == "doctor":
            return doctor.main()
        if arguments.command == "generate":
            return _generate(arguments)
        return demo.main(arguments.device, arguments.format, arguments.heads, arguments.model, arguments.layer)


if __name__ == "__main__":
    sys.exit(main())
