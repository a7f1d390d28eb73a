"""What a command says of an error, and the status that it ends with."""

import sys
import traceback

from numpy.linalg import LinAlgError

from .._data.tables import MissingName

_REFUSED, _BUG = 2, 70


def _is_a_refusal(error: Exception) -> bool:
    """Whether it is of a kind with which the package refuses input, or the system a request."""
    kinds = ImportError, MemoryError, MissingName, OSError, RuntimeError, TypeError, ValueError
    return isinstance(error, kinds) and not isinstance(error, LinAlgError | RecursionError)


def reported(error: Exception) -> int:
    if _is_a_refusal(error):
        print(f"error: {error}", file=sys.stderr)
        return _REFUSED
    traceback.print_exception(error)
    print(
        "This is a bug, and not refused input. Unless it is in a Python file of your own, "
        "please report it with the lines above.",
        file=sys.stderr,
    )
    return _BUG
