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

from .. import _distributed, analysis, gw
from .._arguments import whole_number
from .._cluster import launch_of
from .._messages import listing
from .._posterior import Posterior
from .._result_file import open_result, parts_of
from .._samplers import convergence
from .._samplers.folder import RESULT, Folder
from .._samplers.run import SAMPLERS, ConvergenceWarning, sample
from ..analysis._report import gave
from . import binaries
from . import simulate as simulation
from .compare import compare_folders
from .config import Section, parse_config, read_config
from .doctor import examine
from .priors import numbers_in
from .problem import build_posterior, model_of, start_jax, stored_config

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
    for line in convergence.unit_lines(result):
        _say(line)
    if "log_evidence" in result.attrs:
        _say(convergence.evidence_line(result.attrs))
    for concern in convergence.concerns(result, rows):
        _say(f"WARNING: {concern}")
    _say(f"The draws are in {arguments.output / RESULT}")
    if not arguments.no_report:
        result = _store_curves(result, posterior, config, arguments.output)
        _write_report(result, posterior, arguments.output, truth)
    return 0


def _store_curves(result: Any, posterior: Posterior, config: Section, folder: pathlib.Path) -> Any:
    """They go into the result's file, unless that has been extended or replaced meanwhile."""
    given = posterior.likelihood
    result, lines = binaries.with_all_curves(
        result, given if isinstance(given, dict) else {"": given}, config
    )
    for line in lines:
        _say(line)
    stored = Folder(folder, overwrite=False)
    with stored.locked():
        if stored.finished() == (
            result["posterior"].sizes["draw"],
            result.attrs.get("likelihood_calls"),
        ):
            stored.finish(result)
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


def _write_report(
    result: Any, posterior: Posterior | None, folder: pathlib.Path, truth: Any
) -> bool:
    if missing := [name for name in _REPORT_NEEDS if importlib.util.find_spec(name) is None]:
        _say(f"There is no report without {listing(missing)}. Install the 'report' extra.")
        return False
    likelihood = posterior.likelihood if posterior else None
    analysis.write_report(result, folder / _REPORT, likelihood=likelihood, truth=truth)
    _say(f"The report is {folder / _REPORT}")
    return True


def report(arguments: argparse.Namespace) -> int:
    result, posterior, truth = open_result(arguments.folder / RESULT), None, {}
    if stored := stored_config(result):
        config, data = stored
        truth = _truth(config)
        try:
            posterior = build_posterior(config, arguments.data or data)
            if "curves" not in result and _gave_all(posterior, result):
                result = _store_curves(result, posterior, config, arguments.folder)
        except (OSError, ValueError) as error:
            _say(f"WARNING: the report lacks what needs the samples; see --data. {error}")
    return 0 if _write_report(result, posterior, arguments.folder, truth) else 2


def _gave_all(posterior: Posterior, result: Any) -> bool:
    given = (
        posterior.likelihood
        if isinstance(posterior.likelihood, dict)
        else {"": posterior.likelihood}
    )
    return all(
        part.name in given and gave(given[part.name], part, result) for part in parts_of(result)
    )


def compare(arguments: argparse.Namespace) -> int:
    _say(compare_folders(arguments.folders, arguments.data))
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
