"""Each design as ``(function, data)``, where ``function(params, data)`` is the log likelihood.

None but ours computes the variance.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from likelihood_engine import gw

from .workloads import Table, Workload

Design = tuple[Callable[[Any, Any], jax.Array], Any]


def closing_over(design: Design) -> Design:
    """The same design with its samples as constants of the compiled program.

    XLA can then do the work on data alone once, while it compiles. This is the form that
    gwpopulation's ``JittedLikelihood`` gives its users.
    """
    function, data = design
    return lambda params, _: function(params, data), None


def forms_of(name: str) -> tuple[str, ...]:
    """How a design is given its samples. The engine's manual asks for an argument."""
    return ("argument",) if name in ("engine", "taper", "portable") else ("argument", "closure")


def engine(work: Workload) -> Design:
    return lambda params, likelihood: likelihood(params), work.likelihood()


def portable(work: Workload) -> Design:
    return lambda params, likelihood: likelihood(params), work.likelihood(kernel="portable")


def engine_with_taper(work: Workload) -> Design:
    return lambda params, likelihood: likelihood(params), work.likelihood(
        max_variance=1e9, taper=True
    )


def _padded(tables: list[Table], rows: int, width: int) -> Table:
    """A rectangle in which padding has zero weight. Spare rows repeat the first."""

    def pad(name: str, values: np.ndarray) -> np.ndarray:
        filler = np.inf if name == "log_prior" else values[-1]
        return np.concatenate([values, np.full((width - len(values), *values.shape[1:]), filler)])

    tables = tables + tables[:1] * (rows - len(tables))
    return {name: np.stack([pad(name, table[name]) for table in tables]) for name in tables[0]}


def _rectangle(work: Workload, multiple: int = 1) -> tuple[Table, np.ndarray]:
    counts = np.array([len(table["log_prior"]) for table in work.events])
    return _padded(work.events, -(-len(counts) // multiple) * multiple, counts.max()), counts


def _whole_arrays(work: Workload, weigh: Callable[..., jax.Array], in_logs: bool) -> Design:
    def log_sum(weights: jax.Array) -> jax.Array:
        return logsumexp(weights, axis=-1) if in_logs else jnp.log(weights.sum(axis=-1))

    rectangle, counts = _rectangle(work)
    ragged = counts.sum() < 0.8 * counts.max() * len(counts)
    flat = {name: np.concatenate([table[name] for table in work.events]) for name in rectangle}

    def function(params: Any, data: Any) -> jax.Array:
        weights = weigh(params, data["events"], "events")
        if ragged:  # Only the cheap sums then run over the padding.
            weights = jnp.where(
                data["slots"] < len(weights), weights[data["slots"]], -jnp.inf if in_logs else 0
            )
        value = log_sum(weights).sum() - np.log(counts).sum().item()
        if work.found:
            value -= len(counts) * (
                log_sum(weigh(params, data["found"], "found")) - np.log(work.generated).item()
            )
        return value

    data = {"events": flat if ragged else rectangle, "found": work.found}
    if ragged:
        column = np.arange(counts.max())
        data["slots"] = np.where(
            column < counts[:, None], (np.cumsum(counts) - counts)[:, None] + column, counts.sum()
        )
    return function, jax.device_put(data)


def _model_log_weights(work: Workload, params: Any, table: Any) -> jax.Array:
    density: Any = lambda sample: work.model(params, sample)  # noqa: E731
    for _ in table["log_prior"].shape:
        density = jax.vmap(density)
    return density(table) - table["log_prior"]


def dense(work: Workload) -> Design:
    """The same model function through plain ``jit`` on one device, with XLA's own threads."""
    if work.has_rows:
        table = {name: x for name, x in work.events[0].items() if name != "log_prior"}
        return lambda p, rows: jax.vmap(work.model, (None, 0))(p, rows).sum(), jax.device_put(table)
    return _whole_arrays(
        work, lambda params, table, _: _model_log_weights(work, params, table), in_logs=True
    )


def naive(work: Workload) -> Design:
    """A ``shard_map`` over all devices, with a scan over events and ordinary reverse mode."""
    mesh, split = Mesh(np.array(jax.devices()), "data"), PartitionSpec("data")
    rectangle, counts = _rectangle(work, mesh.size)
    data = {"events": rectangle}
    if work.found:
        rows = mesh.size * -(-len(work.found["log_prior"]) // (4096 * mesh.size))
        parts = {name: np.array_split(values, rows) for name, values in work.found.items()}
        data["found"] = _padded(
            [{n: x[i] for n, x in parts.items()} for i in range(rows)],
            rows,
            len(parts["log_prior"][0]),
        )

    def row_sums(params: Any, rows: Any) -> jax.Array:
        return jax.lax.map(lambda row: logsumexp(_model_log_weights(work, params, row)), rows)

    sums = jax.shard_map(
        row_sums, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )

    def function(params: Any, data: Any) -> jax.Array:
        value = sums(params, data["events"])[: len(counts)].sum() - np.log(counts).sum().item()
        if work.found:
            value -= len(counts) * (
                logsumexp(sums(params, data["found"])) - np.log(work.generated).item()
            )
        return value

    return function, jax.device_put(data, NamedSharding(mesh, split))


def gwpopulation(work: Workload) -> Design | None:
    """Its own models on its JAX back end, with their caches filled before compiling."""
    if work.model is not gw.gwtc3:
        return None
    import gwpopulation as library

    library.set_backend("jax")
    models = library.models
    masses = {
        part: models.mass.SinglePeakSmoothedMassDistribution(mmin=2, mmax=100)
        for part in ("events", "found")
    }
    redshifts = {
        part: models.redshift.PowerLawRedshift(z_max=2.3, cosmo_model="Planck15") for part in masses
    }

    def weights(p: Any, table: Any, part: str) -> jax.Array:
        table = table | {"mass_1": table["mass_1_source"]}
        total = p["mu_chi"] * (1 - p["mu_chi"]) / p["sigma_chi"] - 1
        density = masses[part](table, **{name: p[name] for name in masses[part].variable_names})
        density *= models.spin.iid_spin_magnitude_beta(
            table, 1, p["mu_chi"] * total, (1 - p["mu_chi"]) * total
        )
        density *= models.spin.iid_spin_orientation_gaussian_isotropic(
            table, p["xi_spin"], p["sigma_spin"]
        )
        return (density * redshifts[part](table, lamb=p["lamb"])) * jnp.exp(-table["log_prior"])

    function, data = _whole_arrays(work, weights, in_logs=False)
    function(work.params, data)
    return function, data


def gwkokab(work: Workload) -> Design | None:
    """Its own likelihood function, with an expected number of zero."""
    if not hasattr(work.model, "law"):
        return None
    from gwkokab.inference.poissonlikelihood_utils import discrete_poisson_likelihood_fn

    rectangle, counts = _rectangle(work)

    def function(params: Any, data: Any) -> jax.Array:
        law, nothing = work.model.law(params), lambda *_, **__: (0.0, 0.0)
        groups = [(x,) for x in data]
        return discrete_poisson_likelihood_fn(
            law, nothing, *groups, {"T_obs": 1.0}, (counts,), None
        )

    priors = rectangle["log_prior"]
    return function, jax.device_put((rectangle["masses"], priors, np.isfinite(priors)))


DESIGNS = {
    "engine": engine,
    "taper": engine_with_taper,
    "portable": portable,
    "dense": dense,
    "naive": naive,
    "gwpopulation": gwpopulation,
    "gwkokab": gwkokab,
}
