"""A mock catalogue in a folder, with the config that analyses it."""

import pathlib
import shutil
from typing import Any

import jax

from .._engine import log_sum
from .._files import replacing
from .._mocks import scalar
from .._mocks.detection import require_absent
from ..gw import _mock
from ..gw._coordinates import Coordinates
from .config import Config, LvkEvents, LvkInjections
from .functions import named_function


def write_sources(name: str, folder: pathlib.Path, sizes: dict[str, int], overwrite: bool) -> None:
    require_absent([] if overwrite else [folder / x for x in scalar.FILES])
    scalar.write_mock(scalar.simulate(scalar.POPULATIONS[name], **sizes), name, folder)


def write_binaries(
    config: Config, folder: pathlib.Path, sizes: dict[str, int], overwrite: bool
) -> None:
    """The files that the config reads, from its model at its truth, and the config."""
    events, found, source = config.events, config.injections, config.place.path
    if not (
        isinstance(events, LvkEvents)
        and isinstance(events.files, str)
        and isinstance(found, LvkInjections)
    ):
        problem = 'must read a folder of files, with reader = "lvk" for the injections too.'
        raise config.place.error("events", problem)
    model = named_function(config.model.place, "function", config.model.needed("function"))
    texts = jax.tree.leaves([dict(config.model), config.priors, config.hyperparameters])
    modules = {x.rpartition(":")[0] for x in texts if isinstance(x, str) and ".py:" in x}
    names = events.files, events.needed("table"), found.file, "config.toml", *modules
    for path in (paths := [folder / name for name in names]):
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ValueError(
                f"{source} names {path}, outside {folder}. Give it plain relative paths."
            )
    require_absent([] if overwrite else paths)

    def log_model(columns: Any) -> Any:
        try:
            return log_sum(
                jax.jit(jax.vmap(model, (None, 0)))(config.fixed | config.truth, columns)
            )
        except KeyError as error:
            at = config.place.inside("truth")
            raise at.error(error.args[0], "is missing. Give its true value.") from error

    coordinates = Coordinates(**events.coordinates)
    _mock.write_catalogue(log_model, bool(config.model.poisson), coordinates, paths[:3], **sizes)
    for name in modules:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (source.parent / name).resolve() != (folder / name).resolve():
            with replacing(folder / name) as draft:
                shutil.copyfile(source.parent / name, draft)
    with replacing(folder / "config.toml") as draft:
        draft.write_text(config.place.text, encoding="utf-8")
