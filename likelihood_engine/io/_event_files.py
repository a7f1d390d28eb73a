"""Which files make up each event, and which of their rows are draws of its posterior."""

import collections
import glob
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._messages import listing
from ._burn_in import without_burn_in
from ._chains import BESIDE_CHAINS
from ._formats import Path, choose, open_tables
from ._table import Table, joined

Files = Path | Sequence[Path] | Mapping[str, Path | Sequence[Path]]


def tables_of_events(
    files: Files,
    label: Any,
    names: Sequence[str] | None,
    event_column: str | None,
    burn_in: float | None,
) -> Iterator[tuple[str, Table]]:
    """Each event's name and table. ``label`` may be a mapping by event."""
    if burn_in is not None and not 0 <= burn_in < 1:
        raise ValueError(f"burn_in is {burn_in!r}. Give a share of each chain, from 0 to below 1.")

    def settled(table: Table) -> Table:
        return without_burn_in(table, burn_in, event_column)

    def table(name: str, path: Path) -> Table:
        own = label.get(name) if isinstance(label, Mapping) else label
        return settled(choose(open_tables(path, names), own, path))

    if isinstance(files, Mapping):
        for name, own in files.items():
            yield str(name), joined([table(name, path) for path in paths_of(own)])
    elif isinstance(files, str | os.PathLike) and os.path.isfile(files):
        tables = open_tables(files, names)
        # The tables of these programs' files are analyses of one event, not several events.
        layouts = [x.layout for x in tables.values()]
        is_one_event = {"pesummary", "gwtc1", "pycbc"} & {*layouts} or layouts == ["emcee"]
        if event_column is None and label is None and "" not in tables and not is_one_event:
            yield from ((name.strip(), settled(x)) for name, x in tables.items())
        else:
            yield _stem(files), settled(choose(tables, label, files))
    else:
        yield from _by_run((_stem(path), table(_stem(path), path)) for path in paths_of(files))


def paths_of(files: Any) -> list[Path]:
    if not isinstance(files, str | os.PathLike):
        paths = list(files)
    elif os.path.isfile(files):
        paths = [files]
    else:
        pattern = os.path.join(glob.escape(str(files)), "*") if os.path.isdir(files) else str(files)
        found = filter(os.path.isfile, sorted(glob.glob(pattern, recursive=True)))
        paths = [path for path in found if not path.endswith(BESIDE_CHAINS)]
    if not paths:
        raise FileNotFoundError(f"No file matches {files}. Check the path.")
    return paths


def _stem(path: Path) -> str:
    file = pathlib.Path(str(path).removesuffix(".gz"))
    # MultiNest's root may be just a folder, which then names the fit.
    return file.resolve().parent.name if file.name == ".txt" else file.stem.strip()


def _by_run(named: Iterable[tuple[str, Table]]) -> Iterator[tuple[str, Table]]:
    """Chains of one fit are one event. Counted as several, they would square its likelihood."""
    runs = collections.defaultdict[Any, list[tuple[str, Table]]](list)
    for index, (name, table) in enumerate(named):
        runs[table.run.root if table.run else index].append((name, table))
    for root, members in runs.items():
        names, tables = zip(*members)
        chains = [table.run.chain for table in tables if table.run]
        # Stan numbers the chains of one fit, so files that all have one number are several fits.
        if len(members) == 1 or (len(set(chains)) == 1 and None not in chains):
            yield from members
        elif all(table.run.is_certain for table in tables):
            yield root.name, joined(tables)
        else:
            raise ValueError(
                f"{listing(x.place for x in tables)} look like the output of one fit, but would be "
                f"{len(names)} events. Give files as a mapping from each event's name to its file "
                f"or to a list of its chains, such as {{{root.name!r}: [...]}}."
            )
