"""What files share: text has one decoding, and what is written appears whole and has a version."""

import contextlib
import os
import pathlib
from collections.abc import Iterator


def decode(content: bytes) -> str:
    """Text by its byte-order mark, or else as UTF-8, or else as Windows-1252."""
    from bs4 import UnicodeDammit  # It is slow to import, and most programs read no text.

    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yield an empty file, which takes the place of ``path`` once it is safely on disk."""
    draft = path.with_name(path.name + ".partial")
    try:
        # In somebody else's folder that name may be a link, through which we must not write.
        draft.unlink(missing_ok=True)
        draft.touch(exist_ok=False)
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
        with contextlib.suppress(OSError):
            draft.unlink()


def require_known_format(version: object, newest: int, source: object) -> None:
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{source} has format version {version}, and this release reads up to {newest}. "
            "Upgrade likelihood-engine, or check that it wrote the file."
        )
