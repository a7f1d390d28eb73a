"""Writing a file so that a kill or a full disk leaves the previous one whole."""

import contextlib
import os
import pathlib
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yield a path to write, which takes the place of ``path`` once it is safely on disk."""
    draft = path.with_name(path.name + ".partial")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror or error}. Any earlier version is whole. "
            "Free some space or fix the folder, then run again",
        ) from error
    finally:
        draft.unlink(missing_ok=True)
