"""Earlier formats, turned into the present ones as they are opened. No other code knows of them.

Checkpoints before format 4, and results of format 1, have phrases as keys. In checkpoints of
format 1 a parameter with two bounds is a logit. Before format 3, a transformed prior has the
coordinates of the support that NumPyro declares for it. Nothing here changes a file.
"""

import ast
import contextlib
import functools
import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.scipy.special import log_ndtr, ndtri
from jax.scipy.stats import norm
from numpyro import distributions as dist
from scipy.special import logsumexp

from .._posterior import Prior
from .checkpoint import NAME, Checkpoint, facts_of_the_data, unpack
from .states import Arrays, below

_KEYS = {
    "the seed": "seed",
    "the sampled parameters": "sampled",
    "whether initial is given": "has_initial",
    "the events' data sets": "data/sets",
    "the factors": "factors",
    "the parameters": "parameters",
    "the precision": "precision",
    "whether there is a selection": "has_selection",
    "the number of events": "data/events",
    "the events' names": "data/names",
    "the events' sample counts": "data/counts",
    "the events' being weighted": "data/weighted",
    "the events' being exact": "data/exact",
    "the injections": "data/injections",
    "the injections' total and time": "data/total_and_time",
    "the prior": "prior",
    "the model": "model",
    "the model or the selection": "log_selection",
    "the event_term": "unlimited",
    "the selection's variance": "variance",
    "the sample array": "array",
}
_QUOTED = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


def _key(phrase: str) -> str:
    if found := re.fullmatch(f"(.*) in {_QUOTED}", phrase):
        return f"likelihoods/{ast.literal_eval(found[2])}/{_key(found[1])}"
    if found := re.fullmatch(
        "the checksum of (.*) of (?:the )?(events|injections|event_data)", phrase
    ):
        return f"checksum/{found[2]}/{_key(found[1])}"
    for lead, key in [("column", "column"), ("the prior of", "params"), ("the factor", "factor")]:
        if found := re.fullmatch(f"{lead} {_QUOTED}", phrase):
            return f"{key}/{ast.literal_eval(found[1])}"
    return _KEYS.get(phrase, phrase)


def _facts(old: dict[str, Any]) -> dict[str, Any]:
    facts = {_key(phrase): fact for phrase, fact in old.items()}
    for key in (key for key in facts if key.endswith("data/injections")):
        count = re.match(r"(?:Injections\()?([\d,]+)", str(facts[key]))
        facts[key] = int(count[1].replace(",", "")) if count else 0
    return facts


def result(tree: xr.DataTree, path: pathlib.Path) -> xr.DataTree:
    # Format 3 only adds to format 2: groups, and a dot in place of a slash in a variable's name.
    if (attrs := tree.attrs)["format_version"] > 1:
        return tree
    attrs |= {"format_version": 2, "settings": json.dumps(_facts(json.loads(attrs["settings"])))}
    data = json.loads(attrs["data"]) if "data" in attrs else None
    # The first release kept the checksums only in the checkpoint.
    if data is None and (beside := path.with_name(NAME)).is_file():
        with contextlib.suppress(ValueError):
            data = unpack(beside.read_bytes(), beside)[0]["facts"]
    if data is not None:
        attrs["data"] = json.dumps({"data/sets": []} | facts_of_the_data(_facts(data)))
    return tree


def checkpoint(
    header: dict[str, Any], arrays: Arrays, prior: Prior, source: object
) -> tuple[Checkpoint, str | None]:
    """The checkpoint, and what to tell the user if it is an earlier release's.

    Such a run keeps every draw, and tunes again from the points that it has reached.
    """
    if header["format_version"] > 4:
        return Checkpoint.of(header, arrays), None
    stored = _of_format_4(header, arrays, prior)
    if stored.facts["sampler"] == "SMC":
        stored.state = _particles(stored.state)
    else:
        # Only the state shows that a run has searched for hard edges. One that has not may have
        # begun in a release without a search, and goes on under either setting.
        if "edges" in stored.state:
            stored.facts["seeks_edges"] = True
        stored.state = _chains(stored.state, stored.facts)
    return stored, (
        f"{source} is from an earlier release. The run keeps its draws, tunes again from the "
        "stored points, and then goes on."
    )


def _of_format_4(header: dict[str, Any], arrays: Arrays, prior: Prior) -> Checkpoint:
    """With as much of that format's state as is kept."""
    if (version := header["format_version"]) == 4:
        return Checkpoint.of(header, arrays)
    facts, probes = _facts(header["facts"]), {}
    for phrase, values in below("probes", arrays, ".").items():
        # For plain rows "the model" was their sum, and for events each one's term.
        key = _key(phrase)
        if re.fullmatch(f"the model( in {_QUOTED})?", phrase):
            key, values = (key, values[:4]) if values.ndim > 1 else (key[:-5] + "unlimited", values)
        probes[key] = values
    has_particles = facts["sampler"] == "SMC"
    if has_particles:
        state = {key.rstrip("/"): array for key, array in below("state", arrays, ".").items()}
    else:
        state = _chains_of_format_4(arrays, facts["warmup"])
    state["calls_to_start"] = np.array(header.get("calls_to_start", 0))
    stored = Checkpoint(facts, probes, None, state, header["seconds"])
    # With another number of coordinates it is another run, which its facts will show.
    if probes["points"].shape[1] == prior.size and _have_moved(version, prior):
        _move(version, prior, stored)
    if has_particles:
        stored.state = _particles_of_format_4(state)
    return stored


def _chains_of_format_4(arrays: Arrays, warmup: int) -> Arrays:
    record = below("record", arrays, ".")
    if "n_steps" in record:  # Format 1 lacks these.
        record = dict.fromkeys(["extra_gradients", "jumps"], 0 * record["n_steps"]) | record
    state = {"starts": arrays["state.position"], "chains/edge_steps": arrays["state.edge_steps"]}
    for part, span in [("warmup", np.s_[:warmup]), ("draws", np.s_[warmup:])]:
        state |= {f"{part}/{name}": x[span] for name, x in record.items() if len(x[span])}
    return state


def _chains(old: Arrays, facts: dict[str, Any]) -> Arrays:
    warmup, draws = below("warmup", old), below("draws", old)
    latest = (draws or warmup).get("position", old["starts"][None])[-1]
    tuning = len(warmup.get("lp", ()))
    steps = tuning * len(latest)
    edges = old["chains/edge_steps"].shape[1] if "chains/edge_steps" in old else 0
    values = old["calls_to_start"] + 3 * edges * steps + np.sum(warmup.get("jumps", 0))
    gradients = int(old.get("gradients_to_start", 0))
    gradients += sum(int(np.sum(warmup.get(x, 0))) for x in ("n_steps", "extra_gradients"))
    if facts["sampler"] == "FlowMC":
        values += (facts["global_steps"] + 1) * steps
        gradients += (facts["leapfrog_steps"] + 1) * steps * (edges < latest.shape[1])
    state = {
        "run/starts": old["starts"],
        "run/calls/values": values,
        "run/calls/gradients": gradients,
        "run/iterations": tuning + len(draws.get("lp", ())),
        "run/warmup": tuning - old.get("warmup_start", 0),
        "stage/start/points": latest,
        "stage/start/are_given": True,
    }
    state |= {f"run/draws/{name}": array for name, array in draws.items()}
    if "edges" in old:
        state["run/edges"] = old["edges"]
    return {key: np.asarray(array) for key, array in state.items()}


def _particles_of_format_4(old: Arrays) -> Arrays:
    """As much of it as ``_particles`` reads."""
    state = {key: x for key, x in old.items() if key.startswith("tempering/")}
    state["account/exact"] = old["calls"] + old["calls_to_start"]
    for name in ("latest", "earlier"):
        if len((draws := below(f"importance/{name}", old)).get("x", ())):
            beyond = draws["tempered_log_weights"] > draws["log_weights"].max() + 1
            draws["log_squares"] = np.asarray(logsumexp(2 * draws["log_weights"]))
            draws["unreached"] = np.asarray(beyond.mean())
            state |= {f"{name}/{key}": x for key, x in draws.items()}
    return state


def _particles(old: Arrays) -> Arrays:
    """The latest round of draws is kept, and the tempering begins again from the particles."""
    state = {f"ledger/{key}": x for key, x in below("account", old).items()}
    tempering = below("tempering", old)
    if not tempering or tempering["level"] > 0:  # The particles are still draws of the prior.
        return state
    kept = np.minimum(np.exp(tempering["log_usable"] - tempering["log_supported"]), 1)
    share = {
        "prior_share/kept": kept,
        "prior_share/error": kept * tempering["share_variance"] ** 0.5,
    }
    stage = share | {
        "earlier_points": tempering["walk/x"].reshape(-1, tempering["walk/x"].shape[-1])
    }
    state |= {f"stage/optimisation/{key}": np.asarray(x) for key, x in stage.items()}

    rounds = [below(name, old) for name in ("latest", "earlier")]
    if rounds := [x for x in rounds if np.isfinite(x.get("log_weights", np.nan)).any()]:
        findings = share | {"searched": 0}
        findings["has_modes_left"] = old.get("has_modes_left", False)
        state |= {f"inherited/draws/{key}": x for key, x in rounds[0].items()}
        state |= {f"inherited/findings/{key}": np.asarray(x) for key, x in findings.items()}
    return state


def _have_moved(version: int, prior: Prior) -> bool:
    tried = np.random.default_rng(0).uniform(-1, 1, (8, prior.size))
    return version < 3 and not np.allclose(_converted(version, prior, tried)[0], tried, atol=1e-4)


def _move(version: int, prior: Prior, stored: Checkpoint) -> None:
    """Put every point in the present coordinates, and give its log densities their Jacobian.

    An importance weight is a ratio of two densities, and so stays as it is.
    """
    for arrays in (stored.probes, stored.state):
        for key in [
            key for key in arrays if re.fullmatch(r"points|initial|starts|.*/position|.*/x", key)
        ]:
            if key.startswith(("params/", "factor/")) or not arrays[key].size:
                continue
            arrays[key], change = _converted(version, prior, arrays[key])
            lead = key[: key.rfind("/") + 1]
            densities = (
                ["prior"]
                if key == "points"
                else [lead + x for x in ("lp", "log_prior", "log_density")]
            )
            with np.errstate(invalid="ignore"):
                for own in arrays.keys() & densities:
                    arrays[own] = np.where(change > -np.inf, arrays[own] + change, -np.inf)
                for own in arrays.keys() & [lead + "energy"]:
                    arrays[own] = arrays[own] - change


def _converted(version: int, prior: Prior, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points, and what the change adds to a log density. It is -inf outside the prior."""

    def one(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        def choose(leaf: Any, law: dist.Distribution) -> jax.Array:
            transform = _transform(version, law)
            free = x[prior.places[leaf.name]].reshape(transform.inverse_shape(leaf.shape))
            jacobians.append(transform.log_abs_det_jacobian(free, value := transform(free)).sum())
            return value

        jacobians: list[jax.Array] = []
        new, log_densities = prior.unconstrain(prior.entries.visit(choose))
        change = prior.constrain(new)[1] - log_densities.sum() - sum(jacobians)
        is_inside = jnp.isfinite(log_densities).all() & jnp.isfinite(change)
        return jnp.where(is_inside, new, 0), jnp.where(is_inside, change, -jnp.inf)

    new, change = jax.jit(jax.vmap(one))(jnp.asarray(points.reshape(-1, prior.size), float))
    return np.asarray(new, points.dtype).reshape(points.shape), np.reshape(
        np.asarray(change), points.shape[:-1]
    )


def stored_log_priors(prior: Prior, values: Arrays, present: np.ndarray) -> Iterator[np.ndarray]:
    """What a result's ``lp`` may hold of the prior, as it does not say its coordinates."""

    def as_of(version: int, values: dict[str, jax.Array]) -> jax.Array:
        def choose(leaf: Any, law: dist.Distribution) -> jax.Array:
            transform, value = _transform(version, law), values[leaf.name]
            terms.append(transform.log_abs_det_jacobian(transform.inv(value), value).sum())
            return value

        terms = [prior.unconstrain(values)[1].sum()]
        prior.entries.visit(choose)
        return jnp.stack(terms).sum()

    yield present
    for version in (2, 1):
        yield np.asarray(jax.jit(jax.vmap(functools.partial(as_of, version)))(values))


class _ProbitToLogit(dist.transforms.ParameterFreeTransform):
    def __call__(self, x: Any) -> jax.Array:
        return log_ndtr(x) - log_ndtr(-x)

    def _inverse(self, y: Any) -> jax.Array:
        return ndtri(jax.nn.sigmoid(y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return norm.logpdf(x) - log_ndtr(x) - log_ndtr(-x)


def _transform(version: int, law: dist.Distribution) -> Any:
    """From that format's coordinates onto the support."""
    support = entry = law.support
    while isinstance(entry, dist.constraints.independent):
        entry = entry.base_constraint
    has_bounds = isinstance(entry, dist.constraints.interval | type(dist.constraints.circular))
    first = [_ProbitToLogit()] if has_bounds and version == 2 else []
    return dist.transforms.ComposeTransform([*first, dist.biject_to(support)])
