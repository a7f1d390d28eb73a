"""What every mock catalogue needs: sources drawn until enough are detected, and its files."""

import contextlib
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .._files import replacing

FORMAT_VERSION = 1


def first_detections(draw: Callable[[], tuple[Any, np.ndarray]], wanted: int) -> tuple[Any, int]:
    """That many detected sources, and how many had to be generated.

    ``draw`` gives a batch, as any pytree of arrays, and says which of it are detected.
    """
    parts, numbers, generated = [], np.zeros(0, int), 0
    while len(numbers) < wanted:
        sources, is_detected = draw()
        parts.append(jax.tree.map(lambda x, chosen=is_detected: x[chosen], sources))
        numbers = np.append(numbers, generated + 1 + np.flatnonzero(is_detected))
        generated += len(is_detected)
    return jax.tree.map(lambda *x: np.concatenate(x)[:wanted], *parts), int(numbers[wanted - 1])


def require_absent(paths: Iterable[pathlib.Path]) -> None:
    for path in filter(pathlib.Path.exists, paths):
        raise FileExistsError(f"{path} exists. Choose another folder, or give --overwrite.")


@contextlib.contextmanager
def new_hdf5(path: pathlib.Path, **attributes: Any) -> Iterator[Any]:
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        file.attrs.update(attributes | {"format_version": FORMAT_VERSION})
        yield file
