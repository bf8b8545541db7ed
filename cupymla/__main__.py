"""The command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import __version__
from .cli import demo, doctor
from .formats import FORMATS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m cupymla", description="Multi-head Latent Attention runtime.")
    parser.add_argument("--version", action="version", version=f"cupymla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("demo", help="run a layer on prompts and decoding steps, check the result and time it")
    run.add_argument("--device", help='"cpu", "cuda" or "cuda:N" (default: the GPU if there is one)')
    run.add_argument("--format", choices=FORMATS, help="of the cache (default: the layer's dtype)")
    run.add_argument("--model", metavar="PATH_OR_ID", help="a checkpoint's folder or hub id (default: random weights)")
    run.add_argument("--layer", type=int, default=0, help="of that checkpoint (default: %(default)s)")
    run.add_argument("--heads", type=int, help="of the random layer (default: 128 on a GPU, as in DeepSeek-V3, or 16)")
    commands.add_parser("doctor", help="say what was found, and how to mend what is missing")
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return doctor.main()
    try:
        return demo.main(arguments.device, arguments.format, arguments.heads, arguments.model, arguments.layer)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
