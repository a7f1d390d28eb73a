"""What each command does. Each returns its exit status."""

import argparse
import json
import os
import pathlib
import shlex
import warnings

import jax
import xarray as xr

from .. import analysis, gw, io
from .._arguments import whole_number
from .._cluster import isolation_of_cards, launch_of
from .._mocks.scalar import POPULATIONS
from .._store.result import NAME as RESULT
from .._store.result import data_sets_of
from .._store.run import COMPARISON, EXPORT, NUMBERS
from ..analysis._stored_checks import stored_checks
from ..gw._mock_configs import standard_config
from ..gw._popsummary import OmissionWarning
from . import folders
from .config import Study, parse_config, read_config
from .doctor import examine
from .inputs import Opened
from .printing import comparison_lines, show
from .problem import build_posterior, start_jax
from .running import cluster_of, data_folder, each_variant, run_study
from .simulate import write_binaries, write_sources
from .variants import BASE


def doctor(arguments: argparse.Namespace) -> int:
    # This comes first, since with that fault the processes may never be joined.
    if isolation := isolation_of_cards(os.environ):
        print(f"FAULT  {isolation}", flush=True)
    start_jax(parse_config("", pathlib.Path()), cluster_of(arguments))
    lines, is_well = examine()
    show(*lines)
    return 0 if is_well and not isolation else 1


def check(arguments: argparse.Namespace) -> int:
    study = Study.read(arguments.config, arguments.set)
    opened = Opened()
    start_jax(study.config(), cluster_of(arguments))

    def of_a_variant(name: str) -> int:
        config = study.config(name)
        key = jax.random.key(config.sampler.needed("seed"))
        posterior = build_posterior(config, data_folder(study, arguments), opened)
        outcome = analysis.check(posterior, key=key, hard_edges=config.model.hard_edges or ())
        show(outcome)
        return 0 if outcome.can_start else 1

    return max(each_variant(study, arguments, of_a_variant).values())


def run(arguments: argparse.Namespace) -> int:
    return run_study(Study.read(arguments.config, arguments.set), arguments)


def report(arguments: argparse.Namespace) -> int:
    folder = arguments.folder
    if arguments.config:
        folders.complete(folder, arguments.config, arguments, with_checks=True)
    result = io.read_result(folder / RESULT)
    if not folders.has_checks(result):
        show("The result lacks what needs the samples. --config CONFIG.toml adds it.")
    # The stored config is only read. The files that it names are never opened.
    attrs = result.attrs if "paths" in result.attrs else {}
    study = Study(
        attrs.get("config", ""), folder / RESULT, json.loads(attrs.get("overrides", "[]"))
    )
    config = study.config(attrs.get("variant", BASE))
    return 0 if folders.write_report(result, folder, config) else 2


def compare(arguments: argparse.Namespace) -> int:
    given = arguments.folders
    configs = arguments.config or []
    if len(configs) not in (0, len(given)):
        raise ValueError(f"There are {len(given)} folders. Give --config one file for each.")
    runs = given
    if len(given) == 1:  # That of a config with variants.
        runs = sorted(
            path.parent for path in [*given[0].glob(RESULT), *given[0].glob(f"*/{RESULT}")]
        )
        configs = configs * len(runs)
    if len({folder.resolve() for folder in runs}) < max(len(runs), 2):
        raise ValueError(
            "compare needs two or more different folders, or one with variants. Give each run's "
            "folder once."
        )
    for folder, path in zip(runs, configs):
        folders.complete(folder, path, arguments, with_checks=False)
    results: dict[str, xr.DataTree] = {str(x): io.read_result(x / RESULT) for x in runs}
    show(*comparison_lines(analysis.compare(results)))
    try:
        folders.write_comparison(results, arguments.output or given[0] / COMPARISON)
    except OSError as error:
        if arguments.output:
            raise
        show(f"There is no page. {error.strerror}, or give --output FILE.")
    return 0


def export(arguments: argparse.Namespace) -> int:
    _require_one_process("export")
    result = io.read_result(arguments.folder / RESULT)
    path = arguments.folder / EXPORT
    prefix = arguments.prefix or f"pop {result.attrs.get('variant', '')}"
    analysis.write_numbers(result, arguments.folder / NUMBERS, prefix=prefix)
    show(f"The numbers are in {arguments.folder / NUMBERS}.json, and as macros in {NUMBERS}.tex")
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
    show(f"The popsummary file is {path}", *(f"WARNING: {x}." for x in lacks), *reasons)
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


def _require_one_process(command: str) -> None:
    if launch := launch_of(os.environ):
        raise ValueError(
            f"{launch.size} copies of {command} would write the same files. Start just one."
        )
