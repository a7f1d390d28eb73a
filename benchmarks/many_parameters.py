"""Thousands of parameters: gradients and seconds for an effective draw, with the start-up.

Each run is a process of its own, with a cold cache. The rivals get the same model in plain JAX,
closed over its data, in the non-centred form.
"""

import argparse
import functools
import json
import operator
import os
import pathlib
import runpy
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from jax.scipy.special import logsumexp
from numpyro import distributions as dist
from numpyro.infer.util import initialize_model

import likelihood_engine as le
from likelihood_engine import gw

_CONFIGS = pathlib.Path(__file__).parents[1] / "configs" / "binaries"
_COLUMNS = "model", "sampler", "gradients", "seconds", "effective", "R-hat", "for each", "a second"
_log_prior = operator.itemgetter("log_prior")


class Case(NamedTuple):
    posterior: Callable[[], le.Posterior]
    model: Callable[[], None]
    """The same for NumPyro."""
    nuts: dict[str, int] = {}  # noqa: RUF012


def _standard(name: str, *shape: int) -> jax.Array:
    return numpyro.sample(f"standard_{name}", dist.Normal().expand(shape))


def spline(_: pathlib.Path) -> Case:
    """1,000 heights under a random walk, for 300 events of 64 samples."""
    knots, random, step = np.linspace(-5, 5, 1000), np.random.default_rng(0), 4 / 1000**0.5
    measured = random.normal(random.choice([-1.5, 1.5], 300), np.hypot(0.6, 0.2))
    samples = random.normal(measured[:, None], 0.2, (300, 64))

    def density(heights: jax.Array, x: jax.Array) -> jax.Array:
        return gw.spline(x, knots, heights)

    def posterior() -> le.Posterior:
        events = le.Events.from_padded(samples, log_ref_prior=0.0)
        likelihood = le.Likelihood(density, events, np.zeros(1000))
        return le.Posterior(likelihood, dist.GaussianRandomWalk(step, 1000))

    def model() -> None:
        heights = numpyro.deterministic("params", step * jnp.cumsum(_standard("steps", 1000)))
        logs = jax.vmap(density, (None, 0))(heights, samples.ravel()).reshape(samples.shape)
        numpyro.factor("events", logsumexp(logs, axis=1).sum())

    return Case(posterior, model)


def groups(_: pathlib.Path) -> Case:
    """A logistic regression of 40,000 rows, with 5 slopes and 2,000 group effects."""
    random = np.random.default_rng(0)
    x, group = random.normal(size=(40_000, 5)), random.integers(2000, size=40_000)
    logits = x @ np.linspace(-1, 1, 5) + random.normal(-0.5, 0.7, 2000)[group]
    rows = {"x": x, "group": group, "y": 1.0 * (random.logistic(size=40_000) < logits)}
    prior = {"mu": dist.Normal(0, 2.0), "tau": dist.HalfNormal(1.0), "b": dist.Normal(0, 2.0)}

    def term(p: Any, row: Any) -> jax.Array:
        logit = row["x"] @ p["b"] + p["a"][row["group"]]
        return row["y"] * logit - jax.nn.softplus(logit)

    def posterior() -> le.Posterior:
        example = {"mu": 0.0, "tau": 1.0, "b": np.zeros(5), "a": np.zeros(2000)}
        effects = {"a": lambda p: dist.Normal(p["mu"], p["tau"])}
        return le.Posterior(le.Likelihood(term, le.Rows(rows), example), prior | effects)

    def model() -> None:
        mu, tau = (numpyro.sample(name, prior[name]) for name in ("mu", "tau"))
        a = numpyro.deterministic("a", mu + tau * _standard("a", 2000))
        b = numpyro.sample("b", prior["b"].expand([5]))
        numpyro.factor("rows", term({"a": a, "b": b}, rows).sum())

    return Case(posterior, model)


def _field(
    density: Any, shape: Any, events: Any, found: Any, others: dict[str, Any], **options: Any
) -> Case:
    """``events`` and ``found`` are tables with a ``log_prior``. The second also has a ``total``."""
    roughness, total = dist.LogNormal(0.0, 0.5), found and found.pop("total")

    def law(p: Any) -> Any:
        return gw.field_prior(shape, p["roughness"], level=0.0, level_width=1.0)

    def posterior() -> le.Posterior:
        tables = [dict(zip(events, columns)) for columns in zip(*events.values())]
        likelihood = le.Likelihood(
            density,
            le.Events(tables, log_ref_prior=_log_prior),
            {"heights": np.zeros(shape)} | dict.fromkeys(others, 0.0),
            selection=found and le.Injections(found, log_ref_prior=_log_prior, total=total),
            **options,
        )
        prior = others | {"heights": law}
        return le.Posterior(likelihood, prior, hyperparameters={"roughness": roughness})

    def model() -> None:
        p = {n: numpyro.sample(n, x) for n, x in (others | {"roughness": roughness}).items()}
        field = dist.biject_to(law(p).support)(_standard("modes", *shape))
        p["heights"] = numpyro.deterministic("heights", field)

        def mean_and_variance(table: Any, count: float) -> tuple[jax.Array, jax.Array]:
            flat = {name: x.ravel() for name, x in table.items()}
            logs = jax.vmap(density, (None, 0))(p, flat) - flat["log_prior"]
            logs = logs.reshape(table["log_prior"].shape)
            first, second = logsumexp(logs, axis=-1), logsumexp(2 * logs, axis=-1)
            return jnp.sum(first - np.log(count)), jnp.sum(jnp.exp(second - 2 * first) - 1 / count)

        count, samples = events["log_prior"].shape
        value, variance = mean_and_variance(events, samples)
        if found:
            log_xi, of_xi = mean_and_variance(found, total)
            excess = jnp.maximum(variance + count**2 * of_xi - options["max_variance"], 0)
            value -= count * log_xi + 100 * excess**2
        numpyro.factor("events", value)

    return Case(posterior, model)


def joint_field(folder: pathlib.Path) -> Case:
    """The config of that name, on a GWTC-3 mock of 80 events of 500 and 100,000 injections."""
    if not (stored := folder / "joint_field.npz").exists():
        from likelihood_engine._likelihood import core_of

        from .answer import posterior_of

        sizes = ["--events", "80", "--samples", "500", "--injections", "100000"]
        command = ["simulate", "--population", "gwtc3", "--output", folder / "mock", "--overwrite"]
        subprocess.run([sys.executable, "-m", "likelihood_engine", *command, *sizes], check=True)
        built = posterior_of(_CONFIGS / "joint_field.toml", folder / "mock").likelihood
        arrays = {"found/total": core_of(built).catalogue.injections.total}
        for name, own in zip(["events", "found"], core_of(built).catalogue.groups):
            table = own.read_run(0, int(own.source.starts[-1]))
            for key, x in table.items():
                column = key if isinstance(key, str) else "log_prior"
                arrays[f"{name}/{column}"] = x.reshape(80, -1) if name == "events" else x
        np.savez(stored, **arrays)
    events, found = (
        {key.split("/")[1]: x for key, x in np.load(stored).items() if key.startswith(name)}
        for name in ("events", "found")
    )
    found["total"], others = float(found["total"]), {"lamb": dist.Uniform(-10.0, 10.0)}
    density = runpy.run_path(str(_CONFIGS / "models.py"))["joint_field"]
    case = _field(density, (60, 40), events, found, others, max_variance=2, taper=True)
    return case._replace(nuts={"warmup": 300, "max_tree_depth": 6})


def field(_: pathlib.Path, bins: int = 100, events: int = 500, samples: int = 64) -> Case:
    """100 x 100 bins under a free roughness, for 500 events of 64 samples from two clumps."""
    random, edges = np.random.default_rng(0), np.linspace(-5, 5, bins + 1)
    measured = random.normal(
        random.choice([-1.5, 1.5], (events, 1)), np.hypot(0.6, 0.3), (events, 2)
    )
    x, y = random.normal(measured.T[..., None], 0.3, (2, events, samples))

    def density(p: Any, s: Any) -> jax.Array:
        return gw.binned((s["x"], s["y"]), (edges, edges), p["heights"])

    return _field(density, (bins, bins), {"x": x, "y": y, "log_prior": 0 * x}, None, {})


def ours(sampler: str, case: Case, key: jax.Array, draws: int) -> tuple[Any, int]:
    chains, settings = (16, "hmc") if sampler == "hmc" else (4, le.NUTS(**case.nuts))
    options = {"chains": chains, "draws": 4 * draws // chains, "progress": False}
    result = le.sample(case.posterior(), sampler=settings, key=key, **options)
    drawn = {name: x.values for name, x in result["posterior"].data_vars.items()}
    return drawn, int(result.attrs["gradient_calls"])


def numpyro_nuts(case: Case, key: jax.Array, draws: int) -> tuple[Any, int]:
    """A chain for each core at a time, as its users run it."""
    kernel = numpyro.infer.NUTS(case.model, max_tree_depth=case.nuts.get("max_tree_depth", 10))
    sizes = {"num_warmup": case.nuts.get("warmup", 300), "num_samples": draws, "num_chains": 4}
    run = numpyro.infer.MCMC(kernel, **sizes, progress_bar=False)
    # This records the warm-up too, from the one compiled program.
    run._set_collection_params(0, sizes["num_warmup"] + draws, phase="sample")  # noqa: SLF001
    run.run(key, extra_fields=["num_steps"])
    drawn = {n: np.asarray(x[:, -draws:]) for n, x in run.get_samples(group_by_chain=True).items()}
    return drawn, int(run.get_extra_fields()["num_steps"].sum())


def blackjax_chees(case: Case, key: jax.Array, draws: int) -> tuple[Any, int]:
    """16 chains, with its own estimate of a diagonal metric."""
    import blackjax
    import optax
    from jax.flatten_util import ravel_pytree

    for_start, for_warmup, for_draws = jax.random.split(key, 3)
    start, potential, constrained, _ = initialize_model(for_start, case.model)
    flat, unravel = ravel_pytree(start.z)

    def log_density(x: jax.Array) -> jax.Array:
        return -potential(unravel(x))

    @jax.jit
    def run(points: jax.Array) -> Any:
        warmup = blackjax.chees_adaptation(
            log_density, 16, mass_matrix_estimation="diagonal", _length_floor=flat.size < 3000
        )
        (states, tuned), info = warmup.run(for_warmup, points, 0.05, optax.adam(0.1), 300)
        kernel = jax.vmap(blackjax.dynamic_hmc(log_density, **tuned).step)

        def step(states: Any, keys: jax.Array) -> Any:
            states, info = kernel(keys, states)
            drawn = jax.vmap(lambda x: constrained(unravel(x)))(states.position)
            return states, (drawn, info.num_integration_steps)

        drawn, steps = jax.lax.scan(step, states, jax.random.split(for_draws, (draws // 4, 16)))[1]
        return drawn, steps.sum() + info.info.num_integration_steps.sum()

    drawn, gradients = run(0.3 * jax.random.normal(for_start, (16, flat.size)))
    return {name: np.swapaxes(np.asarray(x), 0, 1) for name, x in drawn.items()}, int(gradients)


CASES = {x.__name__: x for x in (spline, joint_field, groups, field)}
SAMPLERS = {x: functools.partial(ours, x) for x in ("nuts", "hmc")}
SAMPLERS |= {"numpyro": numpyro_nuts, "chees": blackjax_chees}


def measure(model: str, sampler: str, arguments: argparse.Namespace) -> list[Any]:
    if sampler == "numpyro":
        numpyro.set_host_device_count(4)
    case, began = CASES[model](arguments.output), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        drawn, gradients = SAMPLERS[sampler](case, jax.random.key(arguments.seed), arguments.draws)
    seconds = time.perf_counter() - began
    kept = [x for name, x in drawn.items() if not name.startswith("standard_") and name != "rate"]
    columns = [np.moveaxis(x.reshape(*x.shape[:2], -1), 2, 0) for x in kept]
    # Of a large array, some 500 entries that are spread evenly over it are judged.
    scalars = np.concatenate([x[:: len(x) // 500 | 1] for x in columns])
    effective, r_hat = array_stats.ess(scalars).min(), array_stats.rhat(scalars).max()
    return [gradients, seconds, effective, r_hat, gradients / effective, effective / seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--samplers",
        nargs="+",
        default=list(SAMPLERS),
        help="nuts@CHECKOUT runs that of another checkout, such as the last release",
    )
    parser.add_argument("--draws", type=int, default=1000, help="of each of four chains")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=3600, help="the most seconds of a run")
    parser.add_argument("--output", type=pathlib.Path, default="results/many_parameters")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return print(json.dumps(measure(*arguments.one, arguments)))
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(f"| {' | '.join(_COLUMNS)} |", "|---" * len(_COLUMNS) + "|", sep="\n")
    for model in arguments.models:
        CASES[model](arguments.output)  # A mock is made before any clock runs.
        for name in arguments.samplers:
            sampler, _, checkout = name.partition("@")
            # With -P the other checkout's library comes before this one's.
            command = [sys.executable, "-P", __file__, *sys.argv[1:], "--one", model, sampler]
            own = {"JAX_ENABLE_X64": "1", "PYTHONPATH": checkout or str(_CONFIGS.parents[1])}
            try:
                text = subprocess.check_output(
                    command, env=os.environ | own, timeout=arguments.patience
                )
                cells = map(
                    str.format,
                    ["{:,}", "{:.0f}", "{:,.0f}", "{:.3f}", "{:.0f}", "{:.3g}"],
                    json.loads(text),
                )
            except subprocess.TimeoutExpired:
                cells = iter(["", f"over {arguments.patience:.0f}", "", "", "", ""])
            print(f"| {model} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
