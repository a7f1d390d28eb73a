"""The ``likelihood-engine`` command."""

import argparse
import atexit
import gc
import pathlib
import sys
from collections.abc import Sequence

from .. import __version__
from .failures import reported

_INTERRUPTED = 130
_SELDOM = 100_000, 50, 50


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="likelihood-engine", description="Population inference.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error was raised")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="sample a config and its variants, or resume")
    check = commands.add_parser("check", help="look for faults before sampling")
    report = commands.add_parser("report", help="write DIR/report.html from a finished run")
    compare = commands.add_parser("compare", help="Bayes factors and leave-one-out scores of runs")
    export = commands.add_parser(
        "export", help="write a finished run's numbers and popsummary file"
    )
    simulate = commands.add_parser("simulate", help="write a mock catalogue with a known truth")
    doctor = commands.add_parser("doctor", help="test the devices and processes of this job")

    for command in (run, check):
        command.add_argument("config", type=pathlib.Path, metavar="CONFIG.toml")
        command.add_argument("--variant", metavar="NAME", help="only that one, or only the base")
    for command in (run, check, doctor):
        cluster = command.add_argument_group(
            "several processes (found by itself under Slurm or Open MPI)"
        )
        cluster.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
        cluster.add_argument("--processes", type=int, metavar="N")
        cluster.add_argument("--process-id", type=int, metavar="I")
    for command in (run, check, report, compare):
        command.add_argument(
            "--no-cache", action="store_true", help="do not keep compiled programs between runs"
        )
        command.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="in place of the config's, such as priors.alpha.high=6",
        )
        command.add_argument(
            "--data",
            type=pathlib.Path,
            metavar="DIR",
            help="where data paths start, if not at the config",
        )
    for command in (run, simulate):
        command.add_argument("--output", type=pathlib.Path, metavar="DIR", required=True)
        command.add_argument("--overwrite", action="store_true", help="replace what DIR holds")
    run.add_argument(
        "--sampler", metavar="NAME", help="in place of the config's, such as smc or nuts"
    )
    run.add_argument("--draws", type=int, help="in place of the config's; more extend a run")
    run.add_argument("--no-report", action="store_true", help="do not write report.html")
    run.add_argument(
        "--fresh", action="store_true", help="do not start the variants from the base's result"
    )
    export.add_argument("--prefix", metavar="NAME", help="what the LaTeX macros begin with")
    compare.add_argument(
        "--output", type=pathlib.Path, metavar="FILE", help="the page, if not in the first DIR"
    )
    report.add_argument("folder", type=pathlib.Path, metavar="DIR")
    report.add_argument(
        "--config", type=pathlib.Path, help="run its model, to add what the result lacks"
    )
    export.add_argument("folder", type=pathlib.Path, metavar="DIR")
    compare.add_argument("folders", type=pathlib.Path, metavar="DIR", nargs="+")
    compare.add_argument(
        "--config",
        type=pathlib.Path,
        nargs="+",
        help="one for each DIR, to add a missing evidence or error",
    )
    source = simulate.add_mutually_exclusive_group()
    source.add_argument(
        "--population", choices=["masses", "eccentricities", "gwtc3", "gwtc4"], default="masses"
    )
    source.add_argument(
        "--config", type=pathlib.Path, help="make binaries from its model at its [truth]"
    )
    for name, default, meaning in [
        ("events", 100, "detected events"),
        ("samples", 1000, "samples of each event"),
        ("injections", 50_000, "found injections"),
        ("seed", 0, "the random seed"),
    ]:
        simulate.add_argument(
            f"--{name}", type=int, default=default, help=f"{meaning} (default {default})"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Importing and tracing make millions of objects that stay, and Python would search them all for
    # garbage again and again, and once more as it exits.
    gc.set_threshold(*_SELDOM)
    atexit.register(gc.freeze)
    from . import cache, commands  # Slow to import, and --help needs none of it.

    if not getattr(arguments, "no_cache", True):
        cache.keep_compiled_programs()
    try:
        return getattr(commands, arguments.command)(arguments)
    except Exception as error:
        if arguments.traceback:
            raise
        return reported(error)
    except KeyboardInterrupt:
        print("Stopped. The same command resumes a run.", file=sys.stderr)
        return _INTERRUPTED
