"""What a paper's further runs cost on the real GWTC-3 catalogue, for ``benchmarks.answer``."""

import pathlib
import time
import tomllib
import warnings
from typing import Any

import jax
import numpy as np
import tomli_w
import xarray as xr

import likelihood_engine as le
from likelihood_engine import analysis
from likelihood_engine._cli.variants import merged_tables

from .timing import timed_command

_ROOT = pathlib.Path(__file__).parents[1]
_LAST_SEVEN = [
    *("GW200216_220804", "GW200219_094415", "GW200224_222234", "GW200225_060421"),
    *("GW200302_015811", "GW200311_115853", "GW200316_215756"),
]


def uniform(low: float, high: float) -> dict[str, Any]:
    return {"distribution": "Uniform", "low": low, "high": high}


def relative(name: str) -> dict[str, str]:
    return {"function": f"{_ROOT / 'benchmarks' / 'relatives.py'}:{name}"}


VARIANTS: dict[str, dict[str, Any]] = {
    "no-GW170104": {"events": {"exclude": ["GW170104"]}},
    "no-GW190412": {"events": {"exclude": ["GW190412"]}},
    "no-GW190521": {"events": {"exclude": ["GW190521"]}},
    "no-last-seven": {"events": {"exclude": _LAST_SEVEN}},
    "narrower": {"priors": {"alpha": uniform(3, 4)}},
    "wider": {"priors": {"sigpp": uniform(0.5, 20), "delta_m": uniform(0, 15)}},
    "two-more": {
        "model": relative("free_spins"),
        "priors": {"mu_chi_2": uniform(0.1, 0.9), "mu_spin": uniform(-1, 1)},
    },
    "no-peak": {"fixed": {"lam": 0.0, "mpp": 35.0, "sigpp": 4.0}},
    "star-formation": {"fixed": {"lamb": 2.7}},
    "looser": {"model": {"max_variance": 4}},
}
PAIRS = {
    "an ordinary event left out": ("base", "no-GW170104"),
    "a narrower prior": ("base", "narrower"),
    "the last seven events added": ("no-last-seven", "base"),
    "GW190521 left out": ("base", "no-GW190521"),
    "two more parameters": ("base", "two-more"),
}


def base_tables(seed: int, checkout: pathlib.Path = _ROOT) -> dict[str, Any]:
    tables = tomllib.loads((checkout / "configs" / "gwtc3.toml").read_text())
    return merged_tables(tables, {"sampler": {"seed": seed}})


def written(tables: dict[str, Any], folder: pathlib.Path) -> pathlib.Path:
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "config.toml").write_text(tomli_w.dumps(tables))
    return path


def _sampled(posterior: le.Posterior, seed: int, initial: Any) -> tuple[xr.DataTree, float]:
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=le.ConvergenceWarning):
        key = jax.random.key(seed)
        result = le.sample(posterior, sampler="smc", key=key, initial=initial, progress=False)
    return result, time.perf_counter() - began


def pairs(data: pathlib.Path, output: pathlib.Path, seeds: list[int]) -> None:
    """Whichever of a pair runs first pays for the compiling, so they take turns at that."""
    config = written(base_tables(0) | {"variants": VARIANTS}, output / "pairs")
    earlier = {
        name: _sampled(le.load(config, data=data, variant=name), 1000, None)[0]
        for name in dict.fromkeys(old for old, _ in PAIRS.values())
    }
    titles = ["change", "seed", "fresh (s)", "from a result (s)", "effective draws"]
    titles += ["log evidences apart", "medians apart (sd)"]
    print(f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", sep="\n")
    for change, (old, new) in PAIRS.items():
        for seed in seeds:
            posterior = le.load(config, data=data, variant=new)
            order = [None, old] if seed % 2 else [old, None]
            runs = {name: _sampled(posterior, seed, earlier.get(name)) for name in order}
            fresh, warm = (analysis.summary(runs[name][0]) for name in (None, old))
            cells = [
                change,
                seed,
                f"{runs[None][1]:.1f}",
                f"{runs[old][1]:.1f}",
                " and ".join(f"{table['bulk ESS'].min():,.0f}" for table in (fresh, warm)),
                f"{abs(warm.attrs['log_evidence'] - fresh.attrs['log_evidence']):.3f}",
                f"{np.max(abs(warm['median'] - fresh['median']) / fresh['sd']):.2f}",
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _by_itself(tables: dict[str, Any], data: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
    """A config for a release that has no variants, and cannot leave an event out of a table."""
    if excluded := tables["events"].pop("exclude", None):
        folder.mkdir(parents=True, exist_ok=True)
        tables["events"]["files"] = str(folder / "events.nc")
        with xr.open_dataset(data / "events.h5") as events:
            events.drop_vars(excluded).to_netcdf(folder / "events.nc", engine="scipy")
    return written(tables, folder)


def study(data: pathlib.Path, output: pathlib.Path, seed: int, other: pathlib.Path) -> None:
    """The variants by one command, and by a command each of another checkout, with their reports.

    Our base runs first, and is not counted. The other's commands take much the same time for
    every variant, so four stand for them all, two before ours and two after.
    """

    def seconds(config: pathlib.Path, checkout: pathlib.Path, *flags: str) -> float:
        command = ["likelihood_engine", "run", config, "--data", data, "--output", config.parent]
        return timed_command([*command, *flags], checkout)["seconds"]

    def theirs(names: list[str]) -> float:
        tables = {name: merged_tables(base_tables(seed, other), VARIANTS[name]) for name in names}
        configs = [_by_itself(x, data, output / "alone" / name) for name, x in tables.items()]
        return sum(seconds(config, other, "--overwrite") for config in configs)

    config = written(base_tables(seed) | {"variants": VARIANTS}, output / f"study-{time.time_ns()}")
    seconds(config, _ROOT, "--variant", "base")
    before = theirs(["no-GW170104", "narrower"])
    ours = seconds(config, _ROOT)
    after = theirs(["no-GW190521", "two-more"])
    each = (before + after) / 4
    print(f"A variant takes {ours / len(VARIANTS):.1f} s, and a command of {other} {each:.1f} s.")
