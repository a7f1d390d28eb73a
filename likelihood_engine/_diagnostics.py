"""Where pickles of released versions look for ``Diagnostics``."""

from ._likelihood.diagnostics import Diagnostics

__all__ = ["Diagnostics"]
