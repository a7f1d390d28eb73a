"""Time to an answer, on real data or at full size: each sampler as a whole command."""

import argparse
import itertools
import json
import os
import pathlib
import re
import time
from typing import Any

import jax
import numpy as np
from arviz_stats.base import array_stats

import likelihood_engine as le
from likelihood_engine._cli.config import read_config
from likelihood_engine._cli.problem import build_posterior, start_jax

from . import rivals, timing, variants, workloads

Row = dict[str, Any]
_FULL_SIZE = ["--events", 150, "--samples", 10_000, "--injections", 1_000_000]
_COLUMNS = {
    "sampler": "{}",
    "seed": "{}",
    "cores": "{}",
    "calls": "{:,}",
    "subset calls": "{:,}",
    "gradients": "{:,}",
    "seconds": "{:,.1f}",
    "in calls": "{:,.1f}",
    "after the draws": "{:,.1f}",
    "peak MB": "{:,.0f}",
    "effective": "{:,.0f}",
    "a second": "{:.3g}",
    "log evidence": "{:.3f}",
    "error": "{:.3f}",
}


def posterior_of(config: pathlib.Path, data: pathlib.Path) -> le.Posterior:
    start_jax(section := read_config(config), {})
    return build_posterior(section, data)


def ours(
    sampler: str, checkout: pathlib.Path, config: pathlib.Path, data: pathlib.Path, is_warm: bool
) -> Row:
    folder = config.parent
    command = ["likelihood_engine", "run", config, "--data", data, "--output", folder]
    command += ["--sampler", sampler, "--overwrite"]
    cache = folder / "cache" if is_warm else None
    if is_warm:
        timing.timed_command(command, checkout, cache)
    row: Row = timing.timed_command(command, checkout, cache)
    result = le.io.read_result(folder / "posterior.nc")
    drawn = {name: x.values for name, x in result["posterior"].data_vars.items()}
    row |= {
        "effective": min(float(array_stats.ess(x)) for x in drawn.values()),
        "medians": {name: float(np.median(x)) for name, x in drawn.items()},
    }
    row["calls"] = int(result.attrs["likelihood_calls"])
    row["gradients"] = int(result.attrs.get("gradient_calls", 0))
    row["subset calls"] = int(result.attrs.get("subset_calls", 0))
    if "device_seconds" in result.attrs:
        row["in calls"] = float(result.attrs["device_seconds"])
    row["log evidence"] = float(result.attrs["log_evidence"])
    return row | {"error": float(result.attrs["log_evidence_error"])}


def nested(config: pathlib.Path, data: pathlib.Path) -> None:
    """nautilus on our likelihood, in batches. Its effective size is Kish's, of weighted draws."""
    import nautilus

    posterior, spent = posterior_of(config, data), []
    program = jax.jit(lambda likelihood, u: jax.vmap(likelihood)(posterior.from_unit_cube(u)))

    def log_likelihood(u: np.ndarray) -> np.ndarray:
        began = time.perf_counter()
        values = np.asarray(program(posterior.likelihood, u))
        spent.append(time.perf_counter() - began)
        return values

    seed = read_config(config).sampler.seed
    options = {"n_dim": posterior.dim, "vectorized": True, "n_live": 1000, "seed": seed}
    sampler = nautilus.Sampler(lambda u: u, log_likelihood, **options)
    sampler.run(n_eff=4000)
    u, log_weights, _ = sampler.posterior()
    weighted = {"weights": np.exp(log_weights - log_weights.max()), "method": "inverted_cdf"}
    row = {
        "calls": int(sampler.n_like),
        "effective": float(sampler.n_eff),
        "log evidence": float(sampler.log_z),
        "seconds in the likelihood": sum(spent),
        "medians": {
            name: float(np.quantile(x, 0.5, **weighted))
            for name, x in posterior.from_unit_cube(u).items()
        },
    }
    (config.parent / "nautilus.json").write_text(json.dumps(row))


def with_gwpopulation(nautilus: Row, data: pathlib.Path) -> Row:
    """An estimate: nautilus' own time, and its calls at gwpopulation's best cost for one."""
    work, totals = workloads.real(data), []
    design = rivals.gwpopulation(work)
    assert design is not None
    function, samples = rivals.closing_over(design)
    for chains in (1, 16):
        batch = timing.batch_of(work.params, chains)
        program, compiling = timing.compile_batched(function, batch, samples, gradient=False)
        each = timing.interleaved({0: lambda p=program, b=batch: p(b, samples)}, 2)[0] / chains
        totals.append(compiling + each * nautilus["calls"])
    seconds = nautilus["seconds"] - nautilus["seconds in the likelihood"] + min(totals)
    return {key: nautilus[key] for key in ("calls", "effective")} | {"seconds": seconds}


def measure(name: str, seed: int, arguments: argparse.Namespace) -> dict[str, Row]:
    sampler, _, other = name.partition("@")
    checkout, data = pathlib.Path(other or ".").resolve(), arguments.data.resolve()
    folder = arguments.output.resolve() / f"{sampler}-{checkout.name}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "config.toml"
    text = (checkout / arguments.config).read_text()
    config.write_text(re.sub(r"(?m)^seed = \d+", f"seed = {seed}", text))
    if sampler != "nautilus":
        return {name: ours(sampler, checkout, config, data, arguments.warm)}
    spent = timing.timed_command(
        [__spec__.name, "--nested", "--config", config, "--data", data], checkout
    )
    row = json.loads((folder / "nautilus.json").read_text()) | spent
    if read_config(config).model.function != "gwtc3" or arguments.full_size:
        return {name: row}
    return {name: row, "nautilus on gwpopulation (estimated)": with_gwpopulation(row, data)}


def full_size(model: str, output: pathlib.Path) -> tuple[pathlib.Path, pathlib.Path]:
    """The config and the folder of a mock catalogue, which is made once."""
    folder = (output / f"full-{model}").resolve()
    if not (config := folder / "config.toml").exists():
        command = ["likelihood_engine", "simulate", "--population", model, "--output", folder]
        timing.timed_command([*command, *_FULL_SIZE], pathlib.Path())
        config.write_text(re.sub(r"(?m)^draws = \d+", "draws = 1000", config.read_text()))
    return config, folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=pathlib.Path, help="the real catalogue's folder")
    source.add_argument(
        "--full-size", choices=["gwtc3", "gwtc4"], help="a mock of 2.5 million samples"
    )
    parser.add_argument("--cores", type=int, nargs="+", default=[len(os.sched_getaffinity(0))])
    parser.add_argument("--config", type=pathlib.Path, default="configs/gwtc3.toml")
    parser.add_argument(
        "--samplers",
        nargs="+",
        default=["smc", "nuts", "flowmc", "nautilus"],
        help="NAME@CHECKOUT runs one from another checkout, such as the last release",
    )
    parser.add_argument("--warm", action="store_true", help="time a second run, with its cache")
    parser.add_argument(
        "--variants",
        nargs="?",
        const="",
        metavar="CHECKOUT",
        help="time runs from an earlier result, or with CHECKOUT ten variants beside its commands",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--output", type=pathlib.Path, default="results/answer")
    parser.add_argument("--nested", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.nested:
        return nested(arguments.config, arguments.data)
    if arguments.full_size:
        arguments.config, arguments.data = full_size(arguments.full_size, arguments.output)
    start_jax(read_config(arguments.config), {})
    print(timing.machine())
    if arguments.variants is not None:
        folders = arguments.data.resolve(), arguments.output.resolve()
        if not arguments.variants:
            return variants.pairs(*folders, arguments.seeds)
        return variants.study(*folders, arguments.seeds[0], pathlib.Path(arguments.variants))
    print(f"| {' | '.join(_COLUMNS)} |", "|---" * len(_COLUMNS) + "|", sep="\n")
    rows, usable = [], sorted(os.sched_getaffinity(0))
    # The samplers take turns, so a slow spell is shared out.
    for seed, cores, asked in itertools.product(
        arguments.seeds, arguments.cores, arguments.samplers
    ):
        os.sched_setaffinity(0, usable[:cores])
        for name, row in measure(asked, seed, arguments).items():
            rate = row["effective"] / row["seconds"]
            rows.append(
                row := row | {"sampler": name, "seed": seed, "cores": cores, "a second": rate}
            )
            cells = (form.format(row[key]) if key in row else "" for key, form in _COLUMNS.items())
            print(f"| {' | '.join(cells)} |", flush=True)
        record = {"format_version": 1, "machine": timing.machine(), "rows": rows}
        (arguments.output / "results.json").write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
