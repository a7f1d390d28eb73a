"""What each command does. Each returns its exit status."""

import argparse
import importlib.util
import json
import os
import pathlib
import warnings
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import _distributed, analysis, gw
from .._arguments import whole_number
from .._cluster import launch_of
from .._messages import listing
from .._result_file import open_result, parts_of
from .._samplers import convergence
from .._samplers.folder import RESULT, Folder
from .._samplers.run import SAMPLERS, ConvergenceWarning, sample
from . import additions, binaries
from . import simulate as simulation
from .compare import compare_folders
from .config import Section, parse_config, read_config
from .doctor import examine
from .priors import numbers_in
from .problem import build_posterior, model_of, start_jax

_MOST_BRIDGED = 100
"""With more parameters no mixture fits the draws, so their evidence is found only on request."""
_REPORT, _REPORT_NEEDS = "report.html", ("corner", "jinja2", "matplotlib")


def _say(text: object) -> None:
    if _distributed.is_leader():
        print(text, flush=True)


def _cluster(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("coordinator", "processes", "process_id")}


def doctor(arguments: argparse.Namespace) -> int:
    start_jax(parse_config("", pathlib.Path()), _cluster(arguments))
    lines, is_well = examine()
    _say("\n".join(lines))
    return 0 if is_well else 1


def _open_config(arguments: argparse.Namespace) -> tuple[Section, pathlib.Path]:
    config = read_config(arguments.config)
    start_jax(config, _cluster(arguments))
    return config, (arguments.data or arguments.config.parent).resolve()


def _truth(config: Section) -> dict[str, float]:
    population = config.section("simulation").get("population")
    truth = dict(simulation.POPULATIONS[population].truth) if population else {}
    for name, values in numbers_in(config.section("truth"), as_floats=True).items():
        truth |= {f"{name}{list(index) or ''}": float(x) for index, x in np.ndenumerate(values)}
    return truth


def _sampling(config: Section, arguments: argparse.Namespace) -> dict[str, Any]:
    section = config.section("sampler")
    name = arguments.sampler or section["name"]
    own = dict(section.section(name).values)
    options = section.given("chains", "draws", "checkpoint_seconds")
    options |= {key: own.pop(key) for key in ("chains", "draws") if key in own}
    options |= {} if arguments.draws is None else {"draws": arguments.draws}
    try:
        settings = SAMPLERS[name](**own)
    except ValueError as error:
        raise section.error(name, f"has a bad value: {error}") from error
    return options | {"sampler": settings, "key": jax.random.key(section["seed"])}


def run(arguments: argparse.Namespace) -> int:
    config, data = _open_config(arguments)
    options, truth = _sampling(config, arguments), _truth(config)
    posterior = build_posterior(config, data)
    _say(posterior if isinstance(posterior.likelihood, dict) else posterior.likelihood)
    paths = {"config": str(arguments.config.resolve()), "data": str(data)}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = sample(
            posterior,
            hard_edges=config.section("model").get("hard_edges", ()),
            output=arguments.output,
            overwrite=arguments.overwrite,
            attrs={"config": config.text, "paths": json.dumps(paths)},
            **options,
        )
    if arguments.overwrite and _distributed.is_leader():
        (arguments.output / _REPORT).unlink(missing_ok=True)  # It shows the replaced run.
    folder = Folder(arguments.output, overwrite=False)
    if "log_evidence" not in result.attrs and posterior.dim <= _MOST_BRIDGED:
        if folder.lacks("log_evidence"):
            result = _saying(*additions.with_evidence(result, posterior))
        result = folder.amend(result)
    rows, stats = convergence.summarise(result), result["sample_stats"]
    _say(convergence.table(rows, truth))
    seconds, fewest = result.attrs["sampling_time"], min(row.effective for row in rows)
    divergent = (
        f", {float(stats['diverging'].mean()):.1%} divergent" if "diverging" in stats else ""
    )
    variance = float(stats["likelihood_variance"].max())
    _say(
        f"{seconds:.0f} s of sampling, {result.attrs['likelihood_calls']:,} likelihood calls, "
        f"at least {fewest:.0f} effective draws ({fewest / seconds:.3g} "
        f"a second){divergent}, likelihood variance up to {variance:.2g}"
    )
    for line in convergence.unit_lines(result) + convergence.thinning_lines(result):
        _say(line)
    if "log_evidence" in result.attrs:
        _say(convergence.evidence_line(result.attrs))
    for concern in convergence.concerns(result, rows):
        _say(f"WARNING: {concern}")
    _say(f"The draws are in {arguments.output / RESULT}")
    if not arguments.no_report:
        result = folder.amend(_saying(*additions.with_curves_and_checks(result, posterior, config)))
        _write_report(result, arguments.output, truth)
    return 0


def _saying(result: xr.DataTree, lines: list[str]) -> xr.DataTree:
    for line in lines:
        _say(line)
    return result


def _require_one_process(command: str) -> None:
    if launch := launch_of(os.environ):
        raise ValueError(
            f"{launch.size} copies of {command} would write the same files. Start just one."
        )


def export(arguments: argparse.Namespace) -> int:
    _require_one_process("export")
    gw.write_popsummary(open_result(arguments.folder / RESULT), arguments.folder / "popsummary.h5")
    print(f"The popsummary file is {arguments.folder / 'popsummary.h5'}")
    return 0


def _write_report(result: xr.DataTree, folder: pathlib.Path, truth: Any) -> bool:
    if missing := [name for name in _REPORT_NEEDS if importlib.util.find_spec(name) is None]:
        _say(f"There is no report without {listing(missing)}. Install the 'report' extra.")
        return False
    analysis.write_report(result, folder / _REPORT, truth=truth)
    _say(f"The report is {folder / _REPORT}")
    return True


def _add_from(
    path: pathlib.Path, data: pathlib.Path | None, folder: pathlib.Path, with_checks: bool
) -> None:
    """Store what a result lacks, from a config that the user has named."""
    result, config = open_result(folder / RESULT), read_config(path)
    start_jax(config, {})
    posterior = build_posterior(config, (data or path.parent).resolve())
    additions.require_its_own(result, posterior, config)
    if "log_evidence" not in result.attrs:
        result = _saying(*additions.with_evidence(result, posterior))
    if with_checks:
        result = _saying(*additions.with_curves_and_checks(result, posterior, config))
    Folder(folder, overwrite=False).amend(result)


def report(arguments: argparse.Namespace) -> int:
    folder = arguments.folder
    if arguments.config:
        _add_from(arguments.config, arguments.data, folder, with_checks=True)
    result = open_result(folder / RESULT)
    if not all(part.variable("checks") in result for part in parts_of(result)):
        _say("The result lacks what needs the samples. --config CONFIG.toml adds it.")
    # The stored config is only read. The files that it names are never opened.
    text = result.attrs.get("config", "") if "paths" in result.attrs else ""
    truth = _truth(parse_config(text, folder / RESULT))
    return 0 if _write_report(result, folder, truth) else 2


def compare(arguments: argparse.Namespace) -> int:
    folders, configs = arguments.folders, arguments.config or []
    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise ValueError("compare needs two or more different folders. Give each run's once.")
    if len(configs) not in (0, len(folders)):
        raise ValueError(f"There are {len(folders)} folders. Give --config one file for each.")
    for folder, path in zip(folders, configs):
        _add_from(path, arguments.data, folder, with_checks=False)
    _say(compare_folders(folders))
    return 0


def check(arguments: argparse.Namespace) -> int:
    config, data = _open_config(arguments)
    key, edges = (
        jax.random.key(config.section("sampler")["seed"]),
        config.section("model").get("hard_edges", ()),
    )
    outcome = analysis.check(build_posterior(config, data), key=key, hard_edges=edges)
    _say(outcome)
    return 0 if outcome.can_start else 1


def simulate(arguments: argparse.Namespace) -> int:
    _require_one_process("simulate")
    sizes = [
        whole_number(getattr(arguments, n), f"--{n}", 1)
        for n in ("events", "samples", "injections")
    ]
    if arguments.config or arguments.population in binaries.TRUTHS:
        folder, seed = arguments.output, whole_number(arguments.seed, "--seed", 0)
        config = (
            read_config(arguments.config)
            if arguments.config
            else binaries.standard_config(arguments.population, folder)
        )
        start_jax(config, {})
        binaries.simulate_binaries(
            config, model_of(config), folder, sizes, seed, arguments.overwrite
        )
        print(f"Analyse it with the config {folder / 'config.toml'}")
        return 0
    for name in ("events.h5", "injections.h5", "config.toml"):
        if (arguments.output / name).exists() and not arguments.overwrite:
            raise FileExistsError(
                f"{arguments.output / name} exists. Choose another folder, or give --overwrite."
            )
    population = simulation.POPULATIONS[arguments.population]
    mock = simulation.simulate(
        population, sizes[0], sizes[1], sizes[2], whole_number(arguments.seed, "--seed", 0)
    )
    simulation.write_mock(mock, arguments.population, arguments.output)
    print(
        f"The truth is {population.truth}. Analyse it with the config "
        f"{arguments.output / 'config.toml'}"
    )
    return 0
