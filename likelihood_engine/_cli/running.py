"""The ``run`` command: a config's base, and then its variants, in one process."""

import argparse
import dataclasses
import json
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import xarray as xr

from .. import _distributed, analysis, io
from .._inference.diagnostics import ConvergenceWarning
from .._inference.run import sample
from .._inference.samplers import sampler_for
from .._messages import listing
from .._posterior import Hint, Posterior
from .._store.result import NAME as RESULT
from .._store.run import COMPARISON
from ..analysis import _pipeline as pipeline
from . import folders
from .config import Config, Study
from .curves import ConfigCurves
from .failures import reported
from .inputs import Opened
from .printing import comparison_lines, show, summary_lines
from .problem import build_posterior, start_jax
from .variants import BASE

_MOST_BRIDGED = 100
"""With more parameters no mixture fits the draws, so their evidence is found only on request."""


def cluster_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {x: getattr(arguments, x, None) for x in ("coordinator", "processes", "process_id")}


def data_folder(study: Study, arguments: argparse.Namespace) -> pathlib.Path:
    """Where the config's data paths start."""
    return (arguments.data or study.path.parent).resolve()


def each_variant(
    study: Study, arguments: argparse.Namespace, action: Callable[[str], int]
) -> dict[str, int]:
    """The status of each that is asked for. One that fails does not keep the others from it."""
    names = [arguments.variant] if arguments.variant else study.names
    if len(names) == 1:
        return {names[0]: action(names[0])}
    statuses = {}
    for number, name in enumerate(names, 1):
        show(f"\n== {name} ({number} of {len(names)})")
        try:
            statuses[name] = action(name)
        except Exception as error:
            if arguments.traceback:
                raise
            statuses[name] = reported(error)
    if failed := [name for name, status in statuses.items() if status]:
        show(f"\nThese have failed: {listing(failed)}. Mend them, and give the same command.")
    return statuses


def run_study(study: Study, arguments: argparse.Namespace) -> int:
    start_jax(study.config(), cluster_of(arguments))
    opened = Opened()
    base = list[Posterior]()

    def folder_of(name: str) -> pathlib.Path:
        return arguments.output if name == BASE else arguments.output / name

    def of_a_variant(name: str) -> int:
        config = study.config(name)
        curves = ConfigCurves(config)
        options = _sampling(config, arguments) | {"attrs": _origin(study, name, arguments)}
        posterior = build_posterior(config, data_folder(study, arguments), opened)
        if name == BASE:
            base.append(posterior)  # While it lives, the variants share its placed samples.
        elif not arguments.fresh:
            options["initial"] = _draws_in(folder_of(BASE))
        _run(posterior, options, config, curves, folder_of(name), arguments)
        return 0

    statuses = each_variant(study, arguments, of_a_variant)
    finished = [name for name, status in statuses.items() if not status]
    if len(finished) > 1:

        def read() -> dict[str, xr.DataTree]:
            return {name: io.read_result(folder_of(name) / RESULT) for name in finished}

        results = _distributed.as_leader(read)
        show("", *(comparison_lines(analysis.compare(results)) if results else ()))
        if not arguments.no_report:
            folders.write_comparison(results, arguments.output / COMPARISON)
    return max(statuses.values())


def _origin(study: Study, variant: str, arguments: argparse.Namespace) -> dict[str, str]:
    paths = {"config": str(study.path.resolve()), "data": str(data_folder(study, arguments))}
    attrs = {"config": study.text, "paths": json.dumps(paths)}
    attrs |= {"overrides": json.dumps(list(study.settings))} if study.settings else {}
    return attrs | ({} if variant == BASE else {"variant": variant})


def _draws_in(folder: pathlib.Path) -> Hint | None:
    """The leading process reads them. A job of an array may find none yet, and starts afresh."""

    def read() -> Hint | None:
        if not (folder / RESULT).exists():
            return None
        result = io.read_result(folder / RESULT)
        groups = {name: result[name].to_dataset().load() for name in ("posterior", "sample_stats")}
        return Hint(xr.DataTree.from_dict(groups))

    return _distributed.ask(read)


def _run(
    posterior: Posterior,
    options: dict[str, Any],
    config: Config,
    curves: ConfigCurves,
    folder: pathlib.Path,
    arguments: argparse.Namespace,
) -> None:
    show(posterior if isinstance(posterior.likelihood, dict) else posterior.likelihood)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = sample(posterior, output=folder, overwrite=arguments.overwrite, **options)
    if "log_evidence" not in result.attrs and posterior.dim <= _MOST_BRIDGED:
        result = folders.stored(folder, [pipeline.with_evidence(result, posterior)], result)
    result = folders.stored(folder, [pipeline.with_monte_carlo_error(result, posterior)], result)
    show(*summary_lines(result, folders.truth_of(config)), f"The draws are in {folder / RESULT}")
    if arguments.no_report:
        return
    # A finished run has these already, but the config's own curves may have changed since.
    if config.curves or not _distributed.ask(lambda: folders.has_checks(result)):
        stages = pipeline.curves_and_checks(result, posterior, curves)
        result = folders.stored(folder, stages, result)
    folders.write_report(result, folder, config)


def _sampling(config: Config, arguments: argparse.Namespace) -> dict[str, Any]:
    """Arguments of ``sample``. A flag comes first, and then the sampler's own table."""
    table = config.sampler
    defaults = sampler_for(name := arguments.sampler or table.needed("name"))[1]
    own = getattr(table, name)
    options = table.given("chains", "draws", "checkpoint_seconds") | own.given("chains", "draws")
    options |= {} if arguments.draws is None else {"draws": arguments.draws}
    try:
        options["sampler"] = dataclasses.replace(defaults, **own.given(*vars(defaults)))
    except ValueError as error:
        raise table.place.error(name, f"has a bad value: {error}") from error
    return options | {
        "key": jax.random.key(table.needed("seed")),
        "hard_edges": config.model.hard_edges,
    }
