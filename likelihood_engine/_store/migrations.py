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
_FIELDS = {
    **{name: f"chains/{name}" for name in ("position", "lp", "averaging", "edge_steps")},
    **{name: f"chains/{name}" for name in ("gradient", "jump_reach")},
    **{name: f"metric/{name}" for name in ("factor", "directions", "stretches")},
    **{"jumps": "proposal/number", "flow": "proposal/weights"},
    **{f"{x}_{y}": f"proposal/{y}" for x in ("jump", "flow") for y in ("center", "factor")},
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
    """The checkpoint, and what to tell the user if its tuning could not be converted."""
    if (version := header["format_version"]) > 3:
        stored = Checkpoint.of(header, arrays)
        # Only the state shows that a run of format 4 has searched for hard edges. One that has
        # not may have begun in a release without a search, and goes on under either setting.
        if version == 4 and "edges" in stored.state:
            stored.facts["seeks_edges"] = True
        if version == 4 and stored.facts["sampler"] == "SMC":
            stored.state = _particles(stored.state)
            return stored, _tunes_again(source)
        return stored, None
    facts, probes = _facts(header["facts"]), {}
    for phrase, values in below("probes", arrays, ".").items():
        # For plain rows "the model" was their sum, and for events each one's term.
        key = _key(phrase)
        if re.fullmatch(f"the model( in {_QUOTED})?", phrase):
            key, values = (key, values[:4]) if values.ndim > 1 else (key[:-5] + "unlimited", values)
        probes[key] = values
    has_particles, old = facts["sampler"] == "SMC", below("state", arrays, ".")
    state = {x.rstrip("/"): y for x, y in old.items()} if has_particles else _chains(arrays, facts)
    state["calls_to_start"] = np.array(header.get("calls_to_start", 0))
    stored = Checkpoint(facts, probes, None, state, header["seconds"])
    # With another number of coordinates it is another run, which its facts will show.
    has_moved = probes["points"].shape[1] == prior.size and _have_moved(version, prior)
    if has_moved:
        _move(version, prior, stored)
    if has_particles:
        stored.state = _particles(_particles_of_format_4(state))
    elif has_moved or (version == 1 and "draws/position" not in state):
        _tune_again(state)  # A warm-up of format 1 has not kept the gradients that are needed.
    else:
        return stored, None
    return stored, _tunes_again(source)


def _tunes_again(source: object) -> str:
    return (
        f"{source} is from an earlier release, whose tuning cannot be converted. The run keeps "
        "its draws, tunes again from the stored points, and then goes on."
    )


def _chains(arrays: Arrays, facts: dict[str, Any]) -> Arrays:
    old, record = below("state", arrays, "."), below("record", arrays, ".")
    if "n_steps" in record:  # Format 1 lacks these.
        zeros = np.zeros_like(record["n_steps"])
        moved = np.zeros((*zeros.shape, len(old["factor"])), record["lp"].dtype)
        record = {"extra_gradients": zeros, "jumps": zeros, "gradient": moved} | record
        record["gradient_at"] = record["position"]
    unknown = np.full((len(old["position"]), len(old["factor"])), np.nan)
    old = {"lp": record["lp"][-1], "gradient": unknown} | old
    state = {_FIELDS[name]: x for name, x in old.items() if name in _FIELDS}
    parts = {"warmup": np.s_[: facts["warmup"]], "draws": np.s_[facts["warmup"] :]}
    for part, span in parts.items():
        state |= {f"{part}/{name}": x[span] for name, x in record.items() if len(x[span])}
    return state | {"starts": old["position"]}


def _tune_again(state: Arrays) -> None:
    for key in [key for key in state if key.startswith(("chains/", "metric/", "proposal/"))]:
        del state[key]
    state["warmup_start"] = np.array(len(state.get("warmup/position", ())))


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
        findings = share | {"searched": 0, "found_by_one_half": 0.0}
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
