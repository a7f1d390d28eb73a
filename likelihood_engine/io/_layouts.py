"""Finding the tables in nested mappings of arrays, whichever format they came from."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ._table import LARGEST_COLUMN, Table, read_rows, require_within

_DEEPEST = 8
_AXES = ("chain", "draw", "param", "parameter_names")
_NOT_SAMPLES = ("history", "version", "meta_data")
Thunks = dict[str, Callable[[], Any]]


class _Chains(Thunks):
    """The columns of chains of those lengths, which are laid end to end."""

    def __init__(self, columns: Thunks, lengths: list[int]) -> None:
        super().__init__(columns)
        self._lengths = lengths

    def numbers(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._lengths)), self._lengths)


def find_tables(root: Any, path: object) -> dict[str, Table]:
    """The tables of a file, by their place in it."""
    tables = {}
    for keys, columns, layout, scalars in _walk(root, (), "", {}, path):
        label = "/".join(keys)
        place = f"{path} ({label})" if label else str(path)
        if isinstance(columns, str):
            tables[label] = Table(place, {}, layout, refusal=columns)
            continue
        if not layout and label.endswith(("_posterior", "_prior")) and "costheta_jn" in columns:
            layout = "gwtc1"
        tables[label] = Table(place, columns, layout, scalars)
        if isinstance(columns, _Chains):
            tables[label].chains = columns.numbers
        if isinstance(root, dict) and not keys:
            tables[label].as_text = functools.partial(_as_written, root, tables[label])
    return tables


def _as_written(root: dict[str, Any], table: Table, name: str, rows: Any) -> np.ndarray:
    """An event that JSON names "007" is not the number 7."""
    is_listed = isinstance(root.get(name), list)
    return (np.asarray(root[name]) if is_listed else table.read([name])[name])[rows]


def _is_array(node: Any) -> bool:
    return len(getattr(node, "shape", ())) > 0 or isinstance(node, list)


def _as_array(node: Any) -> Any:
    return np.asarray(node) if isinstance(node, list) else node


def _column(node: Any) -> Any:
    array = _as_array(node)
    if isinstance(node, list) and array.dtype.kind == "U":
        # Some programs put numbers in quotes.
        for kind in (np.int64, float):
            with contextlib.suppress(OverflowError, ValueError):
                return np.char.strip(array).astype(kind)
    if isinstance(node, list) and array.dtype.kind in "OU":
        odd = [row for row, entry in enumerate(node) if not isinstance(entry, int | float)]
        if 0 < len(odd) < len(node):
            raise ValueError(f"entry {odd[0]} is {node[odd[0]]!r}, among numbers")
    return array


def _is_compound(node: Any) -> bool:
    return bool(getattr(getattr(node, "dtype", None), "names", None))


def _whole(node: Any, path: object) -> np.ndarray:
    array = _as_array(node)
    require_within(math.prod(array.shape) * array.dtype.itemsize, LARGEST_COLUMN, path)
    return read_rows(array, slice(None))


def _names(node: Any) -> list[str]:
    """Strings, which NetCDF-3 stores as a matrix of letters."""
    letters = (np.atleast_1d(name).tolist() for name in np.asarray(_as_array(node)[:]))
    return [
        (b"".join(x).decode() if isinstance(x[0], bytes) else "".join(x)).strip() for x in letters
    ]


def _axis(node: Any, name: str, usual: int) -> int:
    """Where an array has the axis of that name. Only NetCDF names them."""
    dims = getattr(node, "dims", ())
    return dims.index(name) if name in dims else usual


def _pooled(arrays: Mapping[str, Any], path: object) -> Thunks:
    """The variables that have chains and draws, with all chains end to end."""

    def pooled(array: Any) -> np.ndarray:
        axes = _axis(array, "chain", 0), _axis(array, "draw", 1)
        return np.concatenate(np.moveaxis(_whole(array, path), axes, (0, 1)))

    drawn = {
        name: array
        for name, array in arrays.items()
        if _has_chains(array)
        or (not getattr(array, "dims", ()) and len(_as_array(array).shape) > 1)
    }
    if not drawn:
        return {}
    first = next(iter(drawn.values()))
    shape = _as_array(first).shape
    lengths = [shape[_axis(first, "draw", 1)]] * shape[_axis(first, "chain", 0)]
    return _Chains({name: functools.partial(pooled, x) for name, x in drawn.items()}, lengths)


def _has_chains(node: Any) -> bool:
    return {"chain", "draw"} <= {*getattr(node, "dims", ())}


def _fields(array: Any) -> Thunks:
    return {name: functools.partial(array.__getitem__, name) for name in array.dtype.names}


def _matrix(names: list[str], node: Any, axis: int, path: object) -> Thunks:
    shape = _as_array(node).shape
    if len(shape) != 2 or shape[axis] != len(names) or len(set(names)) < len(names):
        raise ValueError(
            f"{path} has the names {names} for samples of shape {shape}. Save it again."
        )
    whole = functools.cache(lambda: _whole(node, path))
    return {
        name: functools.partial(lambda i: whole().take(i, axis), i) for i, name in enumerate(names)
    }


def _joined(chains: Mapping[str, Any], path: object) -> Thunks:
    # By length first, so that chain 10 follows chain 9.
    parts = [chains[name] for name in sorted(chains, key=lambda name: (len(name), name))]

    def join(name: str) -> np.ndarray:
        return np.concatenate([_whole(part[name], path) for part in parts])

    columns: Thunks = {name: functools.partial(join, name) for name in parts[0].dtype.names}
    return _Chains(columns, [part.shape[0] for part in parts])


def _scalars(node: Mapping[str, Any]) -> dict[str, Any]:
    single = {name: x for name, x in node.items() if getattr(x, "shape", None) in ((), (1,))}
    numbers = {
        name: np.squeeze(np.asarray(x[()]))[()]
        for name, x in single.items()
        if x.dtype.kind in "iuf"
    }
    return {**getattr(node, "attrs", {}), **numbers}


def _walk(
    node: Any, keys: tuple[str, ...], layout: str, scalars: dict[str, Any], path: object
) -> Iterator[tuple[tuple[str, ...], Thunks | str, str, dict[str, Any]]]:
    """Each table's place, its columns or else why it is refused, its layout and its scalars."""
    if _is_compound(node) and _is_array(node):
        yield keys, _fields(node), layout, scalars
    if not isinstance(node, Mapping) or len(keys) > _DEEPEST:
        return
    if refusal := getattr(node, "refusal", None):
        yield keys, refusal, layout, scalars
        return
    scalars = scalars | _scalars(node)
    if "samples" in node and {"filetype", "variable_params", "remapped_params"} & scalars.keys():
        yield from _walk(node["samples"], (*keys, "samples"), "pycbc", scalars, path)
        return
    program = "bilby" if "search_parameter_keys" in node else layout
    for name, found in [
        ("posterior_samples", "pesummary"),
        ("posterior", program),
        ("content", layout),
    ]:
        if isinstance(node.get(name), Mapping) or _is_compound(node.get(name)):
            yield from _walk(node[name], keys, found, scalars, path)
            return
    arrays = {name: x for name, x in node.items() if _is_array(x) and not _is_compound(x)}
    if any(len(x) > 1 if isinstance(x, list) else x.shape[0] > 1 for x in arrays.values()):
        # One number beside longer columns is a scalar that was stored as an array.
        arrays = {
            n: x for n, x in arrays.items() if n in _AXES or getattr(x, "shape", None) != (1,)
        }
    if node.get("mcmc_chains") and isinstance(node["mcmc_chains"], Mapping):
        yield keys, _joined(node["mcmc_chains"], path), "pesummary", scalars
    elif {"parameter_names", "samples"} <= arrays.keys():
        yield (
            keys,
            _matrix(_names(node["parameter_names"]), node["samples"], 1, path),
            layout,
            scalars,
        )
    elif "post" in arrays and ("parameter_labels" in scalars or "col_names" in arrays):
        # It is orbitize's.
        names = _names(arrays.get("col_names", scalars.get("parameter_labels")))
        yield keys, _matrix(names, node["post"], 1, path), layout, scalars
    elif "param" in arrays and _as_array(arrays["param"]).dtype.kind in "SUO":
        names = _names(arrays.pop("param"))
        for name, array in arrays.items():
            if len(_as_array(array).shape) == 2:
                yield (
                    (*keys, name),
                    _matrix(names, array, _axis(array, "param", 0), path),
                    layout,
                    scalars,
                )
    elif {"chain", "draw"} <= arrays.keys() or any(map(_has_chains, arrays.values())):
        yield keys, _pooled(arrays, path), layout, scalars
    else:
        if arrays:
            yield (
                keys,
                {n: functools.partial(_column, x) for n, x in arrays.items()},
                layout,
                scalars,
            )
        for name, child in node.items():
            if name not in _NOT_SAMPLES:
                yield from _walk(child, (*keys, name), layout, scalars, path)
