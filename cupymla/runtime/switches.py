"""Process-wide switches."""

from __future__ import annotations

import os
from dataclasses import dataclass


def _switch(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


@dataclass(slots=True)
class Options:
    """Each starts from its environment variable, and may be assigned at any time."""

    portable: bool = _switch("CUPYMLA_PORTABLE")
    """Run the sm_80 code on every GPU, even where there is a tuned kernel."""
    debug: bool = _switch("CUPYMLA_DEBUG")
    """Copy device tables, lengths and slots to the host and check them. This synchronises."""


options = Options()
