"""What each command does. Each returns its exit status."""

import argparse
import importlib.util
import json
import pathlib
import warnings
from typing import Any

import jax

from .. import _distributed, analysis
from .._arguments import whole_number
from .._messages import listing
from .._posterior import Posterior
from .._result_file import open_result
from .._samplers import convergence
from .._samplers.folder import RESULT
from .._samplers.run import SAMPLERS, ConvergenceWarning, sample
from . import simulate as simulation
from .compare import compare_folders
from .config import NUMBER, Section, read_config
from .problem import build_posterior, start_jax, stored_config

_REPORT, _REPORT_NEEDS = "report.html", ("corner", "jinja2", "matplotlib")


def _say(text: object) -> None:
    if _distributed.is_leader():
        print(text, flush=True)


def _open_config(arguments: argparse.Namespace) -> tuple[Section, pathlib.Path]:
    config = read_config(arguments.config)
    cluster = [arguments.coordinator, arguments.processes, arguments.process_id]
    if any(x is not None for x in cluster) and None in cluster:
        raise ValueError("--coordinator, --processes and --process-id go together. Give all three.")
    distributed: dict[str, Any] = {}
    if arguments.coordinator:
        distributed = dict(zip(["coordinator_address", "num_processes", "process_id"], cluster))
        distributed |= {
            "coordinator_bind_address": arguments.coordinator,
            "cluster_detection_method": "deactivate",
        }
    start_jax(config, distributed)
    return config, (arguments.data or arguments.config.parent).resolve()


def _truth(config: Section) -> dict[str, float]:
    known = config.section("truth")
    for name, value in known.values.items():
        if type(value) not in NUMBER:
            raise known.error(name, f"is {value!r}. Give a number.")
    population = config.section("simulation").get("population")
    return (simulation.POPULATIONS[population].truth if population else {}) | dict(known.values)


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
    if "log_evidence" in result.attrs:
        _say(convergence.evidence_line(result.attrs))
    for concern in convergence.concerns(result, rows):
        _say(f"WARNING: {concern}")
    _say(f"The draws are in {arguments.output / RESULT}")
    if not arguments.no_report:
        _write_report(result, posterior, arguments.output, truth)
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
        except (OSError, ValueError) as error:
            _say(f"WARNING: the report lacks what needs the samples; see --data. {error}")
    return 0 if _write_report(result, posterior, arguments.folder, truth) else 2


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
    for name in ("events.h5", "injections.h5", "config.toml"):
        if (arguments.output / name).exists() and not arguments.overwrite:
            raise FileExistsError(
                f"{arguments.output / name} exists. Choose another folder, or give --overwrite."
            )
    sizes = [
        whole_number(getattr(arguments, n), f"--{n}", 1)
        for n in ("events", "samples", "injections")
    ]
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
