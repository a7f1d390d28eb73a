"""What the commands do for gravitational waves: mock binaries, marginal events and rates."""

import pathlib
import shutil
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import gw
from .._data import Events
from .._files import replacing
from .._likelihood import Likelihood, core_of
from .._result_file import Part
from ..analysis._curves import curves_from, quadrature_of, with_curves
from ..gw import _mock
from ..gw._coordinates import Coordinates
from ..gw._rates import rates_from
from .config import Section, parse_config
from .inputs import coordinate_options
from .priors import numbers_in

_QUOTED_REDSHIFT, _CURVE_DRAWS = 0.2, 200
TRUTHS = {
    "gwtc3": """alpha 3.4, beta 1.1, mmin 5.1, mmax 87, lam 0.04, mpp 34, sigpp 3.6, delta_m 4.8,
        mu_chi 0.28, sigma_chi 0.03, xi_spin 0.66, sigma_spin 1.5, lamb 2.7""",
    "gwtc4": """alpha_1 1.7, alpha_2 4.5, break_mass 36, mpp_1 9.8, sigpp_1 0.7, mpp_2 33,
        sigpp_2 4, lam_0 0.36, lam_1 0.59, mlow_1 5, delta_m_1 4.3, mlow_2 3.5, delta_m_2 4.9,
        beta 1.2, mu_chi 0.1, sigma_chi 0.3, xi_spin 0.6, mu_spin 0.3, sigma_spin 0.8, lamb 3.2""",
}
_STANDARD = """format_version = 1

[events]
reader = "lvk"
files = "events"
table = "events.csv"
ifar_threshold = 1

[injections]
reader = "lvk"
file = "injections.hdf5"
ifar_threshold = 1
snr_threshold = 10

[model]
function = "{name}"
prior = "{name}"
max_variance = 2
taper = true

[sampler]
name = "smc"
seed = 0
draws = 500

[truth]
{truth}
"""


def standard_config(name: str, folder: pathlib.Path) -> Section:
    truth = "\n".join(" = ".join(entry.split()) for entry in TRUTHS[name].split(","))
    return parse_config(_STANDARD.format(name=name, truth=truth), folder / "config.toml")


def simulate_binaries(
    config: Section, model: Any, folder: pathlib.Path, sizes: list[int], seed: int, overwrite: bool
) -> None:
    """Write the files that the config reads, from its model at its truth, and the config."""
    events, found = config.section("events"), config.section("injections")
    if (events.get("reader"), found.get("reader")) != ("lvk", "lvk") or not isinstance(
        events["files"], str
    ):
        raise config.error(
            "events", 'must read a folder of files, with reader = "lvk" for the injections too.'
        )
    paths = [folder / x for x in (events["files"], events["table"], found["file"], "config.toml")]
    modules = {
        x.rpartition(":")[0]
        for x in jax.tree.leaves(dict(config.values))
        if isinstance(x, str) and ".py:" in x
    }
    for path in [*paths, *(folder / name for name in modules)]:
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ValueError(
                f"{config.path} names {path}, outside {folder}. Give it plain relative paths."
            )
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another folder, or give --overwrite.")
    truth = numbers_in(config.section("fixed")) | numbers_in(
        config.section("truth"), as_floats=True
    )

    def log_model(columns: Any) -> Any:
        try:
            return jax.jit(jax.vmap(model, (None, 0)))(truth, columns)
        except KeyError as error:
            raise config.section("truth").error(
                error.args[0], "is missing. Give its true value."
            ) from error

    coordinates = Coordinates(**coordinate_options(events))
    for_events, for_injections = np.random.default_rng(seed).spawn(2)
    drawn, selection = _mock.draw_events(log_model, coordinates, sizes[0], for_events)
    # A rate density sets the time in which so many events are expected. Otherwise it is a year.
    years = sizes[0] / selection if config.section("model").get("poisson") else 1.0
    _mock.write_events(drawn, sizes[1], coordinates.a_max, paths[0], paths[1], for_events)
    _mock.write_injections(_mock.detect(sizes[2], for_injections), years, paths[2], for_injections)
    for name in modules:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (config.path.parent / name).resolve() != (folder / name).resolve():
            shutil.copyfile(config.path.parent / name, folder / name)
    with replacing(paths[3]) as draft:
        draft.write_text(config.text, encoding="utf-8")


def with_reference(config: Section, options: dict[str, Any], example: dict[str, Any]) -> Events:
    """The events of a likelihood whose term is ``signal_or_noise``."""
    if not options.get("poisson"):
        raise config.section("model").error(
            "event_term", "needs a rate density. Set poisson = true."
        )
    given = numbers_in(config.section("fixed")) | numbers_in(
        config.section("reference"), as_floats=True
    )
    for name in example.keys() - given.keys():
        raise config.section("reference").error(
            name, "is missing. Give its value where p_astro was computed."
        )
    return gw.marginal_events(
        options["model"], options["events"], {name: given[name] for name in example}
    )


def with_its_curves(
    result: xr.DataTree, part: Part, likelihood: Likelihood, config: Section
) -> tuple[xr.DataTree, list[str]]:
    """The result with one likelihood's curves and merger rates, and sentences on those."""
    quadrature = quadrature_of(likelihood, result, _CURVE_DRAWS, None)
    curves, labels, lines = curves_from(quadrature), {}, []
    formula = core_of(likelihood).formula
    has_rate = formula.has_injections and (formula.poisson or formula.event_term is None)
    if has_rate and {"redshift", "mass_1_source"} <= curves.keys():
        events = config.section("datasets").section(part.name) if part.name else config
        cosmology = coordinate_options(events.section("events")).get("cosmology", "Planck15")
        rates = rates_from(quadrature, likelihood, _QUOTED_REDSHIFT, cosmology)
        curves, labels, lines = rates.curves | curves, rates.labels, [part.says(repr(rates))]
    named: Any = [{part.curve(name): x for name, x in own.items()} for own in (curves, labels)]
    return with_curves(result, *named), lines
