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
    run = commands.add_parser("demo", help="decode a ragged batch, check the result and time it")
    run.add_argument("--device", help='"cpu", "cuda" or "cuda:N" (default: the GPU if there is one)')
    run.add_argument("--format", choices=FORMATS, default="bfloat16", help="of the cache (default: %(default)s)")
    run.add_argument("--heads", type=int, default=128, help="default: %(default)s, as in DeepSeek-V3")
    commands.add_parser("doctor", help="say what was found, and how to mend what is missing")
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return doctor.main()
    try:
        return demo.main(arguments.device, arguments.format, arguments.heads)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
