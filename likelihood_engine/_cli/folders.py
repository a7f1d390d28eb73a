"""What the commands add to a run's folder after its draws."""

import argparse
import importlib.util
import json
import pathlib
import shlex
from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr

from .. import analysis, io
from .._messages import listing
from .._mocks.scalar import POPULATIONS
from .._posterior import density_of
from .._store.identity import foreign_part
from .._store.result import NAME as RESULT
from .._store.result import data_sets_of
from .._store.run import REPORT, amend
from ..analysis import _pipeline as pipeline
from .config import Config, Study
from .curves import ConfigCurves
from .printing import show
from .problem import build_posterior, start_jax
from .variants import BASE

_PAGES_NEED = "corner", "jinja2", "matplotlib"


def stored(
    folder: pathlib.Path, stages: Iterable[pipeline.Added], result: xr.DataTree
) -> xr.DataTree:
    """Each stage is stored as it ends, so an interrupt loses no more than one."""
    for added, lines in stages:
        show(*lines)
        result = amend(folder, added)
    return result


def has_checks(result: xr.DataTree) -> bool:
    return all(data_set.variable("checks") in result for data_set in data_sets_of(result))


def complete(
    folder: pathlib.Path, path: pathlib.Path, arguments: argparse.Namespace, with_checks: bool
) -> None:
    """Store what a result lacks, from a config that the user has named.

    A stored ``--set`` could name a Python file, so it counts only if the user gives it again.
    """
    result = io.read_result(folder / RESULT)
    study = Study.read(path, arguments.set)
    variant = result.attrs.get("variant", BASE)
    config = study.config(variant if variant in study.names else BASE)
    start_jax(config, {})
    posterior = build_posterior(config, (arguments.data or path.parent).resolve())
    if part := foreign_part(density_of(posterior), result):
        overrides = json.loads(result.attrs.get("overrides", "[]"))
        flags = "".join(f" --set {shlex.quote(setting)}" for setting in overrides)
        raise ValueError(
            f"{path} gives another {part} than the one that was sampled. Give the run's own "
            f"config, and --data if its files have moved.{flags and f' The run had{flags}.'}"
        )
    for stage in (pipeline.with_evidence, pipeline.with_monte_carlo_error):
        result = stored(folder, [stage(result, posterior)], result)
    if with_checks:
        stored(folder, pipeline.curves_and_checks(result, posterior, ConfigCurves(config)), result)


def truth_of(config: Config) -> dict[str, float]:
    truth = dict(POPULATIONS[config.simulation.population].truth) if config.simulation else {}
    for name, values in config.truth.items():
        truth |= {f"{name}{list(index) or ''}": float(x) for index, x in np.ndenumerate(values)}
    return truth


def _can_draw(page: str) -> bool:
    if missing := [name for name in _PAGES_NEED if importlib.util.find_spec(name) is None]:
        show(f"There is no {page} without {listing(missing)}. Install the 'report' extra.")
    return not missing


def write_report(result: xr.DataTree, folder: pathlib.Path, config: Config) -> bool:
    if can_draw := _can_draw("report"):
        analysis.write_report(result, folder / REPORT, truth=truth_of(config))
        show(f"The report is {folder / REPORT}")
    return can_draw


def write_comparison(results: Mapping[str, xr.DataTree], path: pathlib.Path) -> None:
    if _can_draw("page"):
        analysis.write_comparison(results, path)
        show(f"The page that compares them is {path}")
