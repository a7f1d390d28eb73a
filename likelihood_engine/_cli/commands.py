"""What each command does. Each returns its exit status."""

import argparse
import dataclasses
import importlib.util
import json
import os
import pathlib
import shlex
import warnings
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import _distributed, analysis, gw
from .._arguments import whole_number
from .._cluster import isolation_of_cards, launch_of
from .._inference import diagnostics, summary
from .._inference.run import sample
from .._inference.samplers import sampler_for
from .._messages import listing
from .._mocks.scalar import POPULATIONS
from .._posterior import density_of
from .._store.identity import foreign_part
from .._store.result import NAME as RESULT
from .._store.result import data_sets_of, open_result
from .._store.run import EXPORT, REPORT, amend
from ..analysis import _pipeline as pipeline
from ..analysis._comparison import comparison
from ..analysis._stored_checks import stored_checks
from ..gw._mock_configs import standard_config
from ..gw._popsummary import OmissionWarning
from .config import Config, parse_config, read_config
from .curves import further_curves
from .doctor import examine
from .problem import build_posterior, start_jax
from .simulate import write_binaries, write_sources

_MOST_BRIDGED = 100
"""With more parameters no mixture fits the draws, so their evidence is found only on request."""
_REPORT_NEEDS = "corner", "jinja2", "matplotlib"


def doctor(arguments: argparse.Namespace) -> int:
    # This comes first, since with that fault the processes may never be joined.
    if isolation := isolation_of_cards(os.environ):
        print(f"FAULT  {isolation}", flush=True)
    start_jax(parse_config("", pathlib.Path()), _cluster(arguments))
    lines, is_well = examine()
    _print(*lines)
    return 0 if is_well and not isolation else 1


def check(arguments: argparse.Namespace) -> int:
    config, data = _open_config(arguments.config, arguments)
    key, edges = jax.random.key(config.sampler.needed("seed")), config.model.hard_edges
    outcome = analysis.check(build_posterior(config, data), key=key, hard_edges=edges or ())
    _print(outcome)
    return 0 if outcome.can_start else 1


def run(arguments: argparse.Namespace) -> int:
    (config, data), folder = _open_config(arguments.config, arguments), arguments.output
    further = further_curves(config)
    options, posterior = _sampling(config, arguments), build_posterior(config, data)
    _print(posterior if isinstance(posterior.likelihood, dict) else posterior.likelihood)
    paths = {"config": str(arguments.config.resolve()), "data": str(data)}
    options["attrs"] = {"config": config.place.text, "paths": json.dumps(paths)}
    with warnings.catch_warnings(action="ignore", category=diagnostics.ConvergenceWarning):
        result = sample(posterior, output=folder, overwrite=arguments.overwrite, **options)
    if "log_evidence" not in result.attrs and posterior.dim <= _MOST_BRIDGED:
        result = _stored(folder, *pipeline.with_evidence(result, posterior))
    result = _stored(folder, *pipeline.with_monte_carlo_error(result, posterior))
    _print(*summary.summary_lines(result, _truth(config)), f"The draws are in {folder / RESULT}")
    if not arguments.no_report:
        for added in pipeline.curves_and_checks(result, posterior, further):
            result = _stored(folder, *added)
        _write_report(result, folder, config)
    return 0


def report(arguments: argparse.Namespace) -> int:
    folder = arguments.folder
    if arguments.config:
        _add_from(arguments.config, folder, arguments, with_checks=True)
    result = open_result(folder / RESULT)
    if not all(x.variable("checks") in result for x in data_sets_of(result)):
        _print("The result lacks what needs the samples. --config CONFIG.toml adds it.")
    # The stored config is only read. The files that it names are never opened.
    text = result.attrs.get("config", "") if "paths" in result.attrs else ""
    return 0 if _write_report(result, folder, parse_config(text, folder / RESULT)) else 2


def compare(arguments: argparse.Namespace) -> int:
    folders, configs = arguments.folders, arguments.config or []
    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise ValueError("compare needs two or more different folders. Give each run's once.")
    if len(configs) not in (0, len(folders)):
        raise ValueError(f"There are {len(folders)} folders. Give --config one file for each.")
    for folder, path in zip(folders, configs):
        _add_from(path, folder, arguments, with_checks=False)
    _print(comparison({str(folder): open_result(folder / RESULT) for folder in folders}))
    return 0


def export(arguments: argparse.Namespace) -> int:
    _require_one_process("export")
    result, path = open_result(arguments.folder / RESULT), arguments.folder / EXPORT
    with warnings.catch_warnings(record=True, action="always") as caught:
        gw.write_popsummary(result, path)
    lacks = [
        str(x.message).partition(". ")[0].rstrip(".")
        for x in caught
        if x.category is OmissionWarning
    ]
    checks = [stored_checks(result, data_set) for data_set in data_sets_of(result)]
    reasons = [note for own in checks if own for note in own.notes]
    if not all(checks):
        folder = shlex.quote(str(arguments.folder))
        reasons = [f"This adds them: likelihood-engine report {folder} --config CONFIG.toml"]
    _print(f"The popsummary file is {path}", *(f"WARNING: {x}." for x in lacks), *reasons)
    return 0 if "curves" in result else 1


def simulate(arguments: argparse.Namespace) -> int:
    _require_one_process("simulate")
    least, name = {"events": 1, "samples": 1, "injections": 1, "seed": 0}, arguments.population
    sizes = {x: whole_number(getattr(arguments, x), f"--{x}", least[x]) for x in least}
    folder, path = arguments.output, arguments.output / "config.toml"
    if arguments.config or name not in POPULATIONS:
        config = (
            read_config(arguments.config)
            if arguments.config
            else parse_config(standard_config(name), path)
        )
        start_jax(config, {})
        write_binaries(config, folder, sizes, arguments.overwrite)
    else:
        write_sources(name, folder, sizes, arguments.overwrite)
        print(f"The truth is {POPULATIONS[name].truth}.")
    print(f"Analyse it with the config {path}")
    return 0


def _print(*lines: object) -> None:
    for line in lines if _distributed.is_leader() else ():
        print(line, flush=True)


def _cluster(arguments: argparse.Namespace) -> dict[str, Any]:
    return {x: getattr(arguments, x, None) for x in ("coordinator", "processes", "process_id")}


def _require_one_process(command: str) -> None:
    if launch := launch_of(os.environ):
        raise ValueError(
            f"{launch.size} copies of {command} would write the same files. Start just one."
        )


def _open_config(path: pathlib.Path, arguments: argparse.Namespace) -> tuple[Config, pathlib.Path]:
    """The config, and the folder where its data paths start."""
    config = read_config(path)
    start_jax(config, _cluster(arguments))
    return config, (arguments.data or path.parent).resolve()


def _truth(config: Config) -> dict[str, float]:
    truth = dict(POPULATIONS[config.simulation.population].truth) if config.simulation else {}
    for name, values in config.truth.items():
        truth |= {f"{name}{list(index) or ''}": float(x) for index, x in np.ndenumerate(values)}
    return truth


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


def _stored(folder: pathlib.Path, result: xr.DataTree, lines: list[str]) -> xr.DataTree:
    _print(*lines)
    return amend(folder, result)


def _add_from(
    path: pathlib.Path, folder: pathlib.Path, arguments: argparse.Namespace, with_checks: bool
) -> None:
    """Store what a result lacks, from a config that the user has named."""
    result, (config, data) = open_result(folder / RESULT), _open_config(path, arguments)
    posterior = build_posterior(config, data)
    if part := foreign_part(density_of(posterior), result):
        raise ValueError(
            f"{path} gives another {part} than the one that was sampled. Give the run's own "
            "config, and --data if its files have moved."
        )
    result = _stored(folder, *pipeline.with_evidence(result, posterior))
    result = _stored(folder, *pipeline.with_monte_carlo_error(result, posterior))
    if with_checks:
        for added in pipeline.curves_and_checks(result, posterior, further_curves(config)):
            _stored(folder, *added)


def _write_report(result: xr.DataTree, folder: pathlib.Path, config: Config) -> bool:
    if missing := [name for name in _REPORT_NEEDS if importlib.util.find_spec(name) is None]:
        _print(f"There is no report without {listing(missing)}. Install the 'report' extra.")
        return False
    analysis.write_report(result, folder / REPORT, truth=_truth(config))
    _print(f"The report is {folder / REPORT}")
    return True
