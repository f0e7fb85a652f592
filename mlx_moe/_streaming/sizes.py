"""Counts of bytes, as people write them."""

import math
import numbers
import re
from fractions import Fraction
from typing import Literal

# As a caller gives it, and as it is understood.
ExpertMemory = int | float | str | None
Budget = int | Literal["auto"] | None

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgt])(i?))?b?", re.ASCII)


def budget_of(given: ExpertMemory) -> Budget:
    """K, M, G and T are powers of 1000, and with an `i` of 1024."""
    if given is None:
        return None
    if isinstance(given, str):
        text = given.strip().lower()
        if text in ("auto", "none"):
            return "auto" if text == "auto" else None
        if match := _SIZE.fullmatch(text):
            power = " kmgt".index(match[2] or " ")
            return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)
    elif isinstance(given, numbers.Real) and not isinstance(given, bool) and 0 <= given < math.inf:
        return int(given)
    raise ValueError(
        f"expert_memory is {given!r}, but needs to be 'auto', None, a count of bytes, or a size"
        " such as '8G', '8GiB' or '500 MB'"
    )


def size_text(count: int) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count} B"
