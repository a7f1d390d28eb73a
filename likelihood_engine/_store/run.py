"""A run's folder. Only the leading process touches it, and all share its fate."""

import collections
import contextlib
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._files import replacing
from .._posterior import Density
from . import checkpoint, identity, migrations, states
from .checkpoint import Checkpoint, naming_damage
from .lock import locked
from .result import FORMAT_VERSION, PENDING, Piece, open_result, write_result
from .result import NAME as RESULT

REPORT, EXPORT, NUMBERS, COMPARISON = "report.html", "popsummary.h5", "numbers", "comparison.html"
"""What the commands make of a result, and put beside it."""
_RENEWED = "curves", "checks", "reweighted", "subpopulations"
"""The groups that another config can change, as by asking for a further curve."""


class StoredRun:
    """Call ``resume``, and ``begin`` if there is nothing to resume.

    Args:
        facts: The settings that a stored run must share. The density adds its own.
        initial: The starting points, if the user gave them.
    """

    def __init__(
        self,
        folder: pathlib.Path,
        overwrite: bool,
        density: Density,
        facts: dict[str, Any],
        initial: np.ndarray | None,
        draws: int,
    ) -> None:
        self._folder, self._discard, self._density = folder, overwrite, density
        self._initial, self._draws = initial, draws
        self._checkpoint = Checkpoint(
            facts | density.likelihood.facts(), {}, identity.traces(density)
        )
        self._finished: tuple[int, dict[str, Any]] = 0, {}
        """The draws and the attributes of the stored result."""
        self.notice: str | None = None
        """What the user should know, if the run is to go on."""

    @property
    def facts(self) -> dict[str, Any]:
        return self._checkpoint.facts

    @property
    def seconds(self) -> float:
        return self._checkpoint.seconds

    def resume(self, schema: states.Schema, kind: type, visited: Callable[[Any], Any]) -> Any:
        """The sampler's state, or None if the folder has none. Another run's is refused."""
        if self._discard or (content := self._read()) is None:
            return None
        source, now = self._folder / checkpoint.NAME, self._checkpoint
        header, arrays = checkpoint.unpack(content, source)
        with naming_damage(source):
            stored, self.notice = migrations.checkpoint(header, arrays, self._density.prior, source)
        change = identity.changed_run(stored, now, self._density, self._initial)
        if not change:
            with naming_damage(source):
                state = states.from_arrays(schema, kind, stored.state)
            change = identity.changed_draw(self._density, *visited(state))
        if change:
            raise ValueError(
                f"{self._folder} holds another run: {change}. Undo that, choose another folder, "
                "or ask for overwrite."
            )
        now.probes, now.seconds = stored.probes, stored.seconds
        self._finished = _distributed.ask(self._read_finished)
        if self._finished[0] > self._draws:
            raise ValueError(
                f"{self._folder} holds a finished result of {self._finished[0]} draws, more than "
                f"the {self._draws} asked for. Ask for that many, or choose another folder."
            )
        return state

    def begin(self, points: np.ndarray) -> None:
        self._checkpoint.probes = identity.probes(self._density, points, self._initial)

    def save(self, schema: states.Schema, state: Any, seconds: float) -> None:
        def write() -> None:
            self._checkpoint.state = states.to_arrays(schema, state)
            self._checkpoint.seconds = seconds
            with replacing(self._folder / checkpoint.NAME) as draft:
                self._checkpoint.write(draft)
                if self._discard:  # The old result must never be taken for this checkpoint's.
                    self._remove_what_shows_the_result()
                    (self._folder / RESULT).unlink(missing_ok=True)

        _distributed.as_leader(write)
        self._discard = False

    def finish(self, result: xr.DataTree, pending: Iterator[Piece]) -> None:
        """Store the result. If the folder has the same, take any attributes added to that since.

        All processes make the ``pending`` pieces together. The leader's result then has those
        variables from the file, and the others' lack them.
        """
        draws, attrs = self._finished
        if (
            self._draws > draws
            or attrs.get("likelihood_calls", np.inf) < result.attrs["likelihood_calls"]
        ):
            with _distributed.failing_together():
                try:
                    if _distributed.is_leader():
                        self._replace_the_result(result, pending)
                finally:
                    # Whatever has become of the file, no process may leave the others waiting.
                    collections.deque(pending if jax.process_count() > 1 else (), maxlen=0)
        else:
            result.attrs = attrs | result.attrs
            if attrs["format_version"] < FORMAT_VERSION:
                _distributed.as_leader(lambda: self._correct_the_rates(result))
        groups = [
            name
            for name, group in result.children.items()
            if any(PENDING in variable.encoding for variable in group.variables.values())
        ]
        stored = _distributed.as_leader(lambda: groups and open_result(self._folder / RESULT))
        for name in groups:
            del result[name]
            if stored and name in stored:
                result[name] = stored[name]

    def _correct_the_rates(self, result: xr.DataTree) -> None:
        """An earlier release took every model to be normalised, and so may have stored others."""
        stored, changed = open_result(self._folder / RESULT), False
        for name, rate in result["posterior"].data_vars.items():
            old = stored["posterior"].data_vars.get(name)
            if "description" not in rate.attrs or old is None or old.shape != rate.shape:
                continue
            if old.attrs.get("units") != rate.attrs.get("units") or not np.allclose(
                old, rate, atol=0
            ):
                stored["posterior"][str(name)], changed = rate, True
        if changed:
            self._replace_the_result(stored)

    def _replace_the_result(self, result: xr.DataTree, pending: Iterable[Piece] = ()) -> None:
        self._remove_what_shows_the_result()
        write_result(result, self._folder / RESULT, pending)

    def _remove_what_shows_the_result(self) -> None:
        """Beside a new result, these would be taken to show its draws."""
        for name in (REPORT, EXPORT, f"{NUMBERS}.json", f"{NUMBERS}.tex", COMPARISON):
            (self._folder / name).unlink(missing_ok=True)

    def _read(self) -> bytes | None:
        def read() -> bytes | None:
            if (self._folder / checkpoint.NAME).exists():
                return (self._folder / checkpoint.NAME).read_bytes()
            if (self._folder / RESULT).exists():
                raise FileExistsError(
                    f"{self._folder / RESULT} is a finished result, with no checkpoint to go on "
                    "from. Choose another folder, or ask for overwrite."
                )
            return None

        content = _distributed.as_leader(read)
        if (size := _distributed.gather(None if content is None else len(content))[0]) is None:
            return None
        return _distributed.from_leader(np.frombuffer(content or bytes(size), np.uint8)).tobytes()

    def _read_finished(self) -> tuple[int, dict[str, Any]]:
        if not (self._folder / RESULT).exists():
            return 0, {}
        result = open_result(self._folder / RESULT)
        attrs = {str(name): np.asarray(x).tolist() for name, x in result.attrs.items()}
        return result["posterior"].sizes["draw"], attrs


@contextlib.contextmanager
def stored_run(output: str | os.PathLike[str] | None, *run: Any) -> Iterator[StoredRun | None]:
    """The locked folder, if there is one. ``run`` is what else ``StoredRun`` takes."""
    with locked(pathlib.Path(output)) if output else contextlib.nullcontext():
        yield StoredRun(pathlib.Path(output), *run) if output else None


def amend(folder: pathlib.Path, result: xr.DataTree) -> xr.DataTree:
    """Store what has been added to the folder's result, unless its run has gone on meanwhile.

    Returns it with whatever was added before, in the leading process.
    """

    def merged() -> xr.DataTree:
        stored = open_result(folder / RESULT)
        ours, theirs = (np.asarray(x["sample_stats"]["lp"]) for x in (result, stored))
        if not np.array_equal(ours, theirs):
            return result
        groups = {
            name: x
            for name, x in result.children.items()
            if name not in stored
            or (name.startswith(_RENEWED) and not x.identical(stored.children[name]))
        }
        if groups or result.attrs.keys() - stored.attrs.keys():
            stored.attrs = result.attrs | stored.attrs
            stored.update(groups)
            write_result(stored, folder / RESULT)
        return stored

    with locked(folder):
        return _distributed.as_leader(merged) or result
