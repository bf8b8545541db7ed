"""A JSON object's values, read with checks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def is_positive(value: Any) -> bool:
    """Whether it is a number, and above zero and finite in float32."""
    return isinstance(value, int | float) and not isinstance(value, bool) and _SMALLEST <= value <= _LARGEST


class Settings:
    """null means absent."""

    def __init__(self, values: object, name: str = "config.json") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{name}: expected a JSON object, got {values!r}")
        self.name, self.values = name, {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key, default)
        if key in self and not isinstance(value, kind):
            raise ValueError(f"{key} in {self.name}: expected a {kind.__name__}, got {value!r}")
        return value

    def section(self, key: str) -> Settings:
        """A nested object, which is empty if it is absent."""
        return Settings(self.get(key, dict, {}), key)

    def spelling(self, *keys: str) -> str:
        """The first of a setting's names that is there, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def number(self, key: str, default: float | None = None, *, may_be_zero: bool = False) -> float:
        """A positive number, which must be there if it has no default."""
        value: Any = self.values.get(key, default)
        if not (is_positive(value) or (may_be_zero and type(value) in (int, float) and value == 0)):
            raise ValueError(f"{key} in {self.name}: expected a positive number in float32's range, got {value!r}")
        return value  # type: ignore[no-any-return]

    def integer(self, key: str, default: int | None = None, *, may_be_zero: bool = False) -> int:
        value = self.number(key, default, may_be_zero=may_be_zero)
        if value != int(value):
            raise ValueError(f"{key} in {self.name}: expected a whole number, got {value!r}")
        return int(value)
