"""Pieces of error messages that every layer words the same way."""

import difflib
from collections.abc import Iterable


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def choices(name: object, valid: Iterable[object]) -> str:
    """A sentence with the valid names, led by the one nearest to ``name``."""
    valid = [str(choice) for choice in valid]
    nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The choices are {listing(valid, 30)}."


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
