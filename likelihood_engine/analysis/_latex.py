"""Numbers and names as LaTeX. No text of a user's reaches it but letters, and comments."""

import collections
import hashlib
import math
import re
import string
import unicodedata
from collections.abc import Iterable

_DIGITS = ["Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine"]
_PLAIN_POWERS = range(-3, 5)
"""A number of another size is written with its power of ten."""
_LONGEST = 60
_LETTERS_OF_A_HASH = 8


def letters_of(name: str) -> str:
    """``mu_chi[2]`` becomes ``MuChiTwo``, and a Greek letter its name."""
    words = []
    for part in re.findall(r"[A-Za-z]+|[0-9]|[^\x00-\x7f]", unicodedata.normalize("NFKD", name)):
        if not part.isascii():
            is_a_letter = unicodedata.category(part).startswith("L")
            part = unicodedata.name(part, "").rpartition(" ")[2].lower() * is_a_letter
        word = _DIGITS[int(part)] if part.isdigit() else re.sub("[^A-Za-z]", "", part)
        words.append(word[:1].upper() + word[1:])
    return "".join(words)[:_LONGEST]


def distinct_letters(names: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """For names in several parts. Those that would be the same all end in a hash of themselves."""
    plain = {name: "".join(map(letters_of, name)) for name in names}
    counts = collections.Counter(plain.values())

    def hashed(name: tuple[str, ...]) -> str:
        digest = hashlib.sha256(ascii(name).encode()).digest()[:_LETTERS_OF_A_HASH]
        return "".join(string.ascii_lowercase[byte % 26] for byte in digest)

    return {name: x if counts[x] == 1 else f"{x}X{hashed(name)}" for name, x in plain.items()}


def rounded(value: float, below: float, above: float) -> tuple[str, str, str, str]:
    """The value with its errors, then by itself, and the two ends of its interval.

    The lesser error keeps two digits, unless the other is ten times as large.
    """
    error = max(min(below, above), max(below, above) / 10)
    size = max(abs(value), below, above)
    if not 0 < error < math.inf:
        error = 1e-2 * size or 1.0
    power = _power_of(size or 1.0)
    power = 0 if power in _PLAIN_POWERS else power
    decimals = 1 - _power_of(error) + power
    scale = rf" \times 10^{{{power}}}" if power else ""

    def text(number: float) -> str:
        return f"{round(number / 10.0**power, decimals) + 0.0:.{max(decimals, 0)}f}"

    whole = f"{text(value)}^{{+{text(above)}}}_{{-{text(below)}}}"
    if below == above:
        whole = rf"{text(value)} \pm {text(above)}" if above else text(value)
        whole = f"({whole})" if power and above else whole
    alone = (text(number) + scale for number in (value, value - below, value + above))
    return whole + scale, *alone  # type: ignore[return-value]


def _power_of(number: float) -> int:
    """That of its leading digit, once it is rounded to two digits."""
    return int(f"{number:.1e}".partition("e")[2])
