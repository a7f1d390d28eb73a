"""A whole NumPyro model, as a prior, likelihoods on the devices, and plain factors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import log_density

from .. import _distributed
from .._data import Rows
from .._data.params import Flat, Structure
from .._engine import NotByRow, by_row, compile_ahead, freeze, quick_jit
from .._likelihood import Likelihood, core_of
from .._messages import listing
from .density import Density
from .prior import Prior
from .product import Product
from .sites import Run, SiteEntries, Sites


class Converted(NamedTuple):
    density: Density
    likelihoods: dict[str, Likelihood]
    dims: dict[str, list[str | None]]
    account: list[str]
    """Which site went where, and why."""


def convert(model: Callable[[], Any]) -> Converted:
    sites = Sites(model)
    structure, parts = Structure.from_tree(sites.latent), dict[str, Any]()
    theirs = _numpyros_density(model, structure)
    calls, adapters = list[tuple[str, Likelihood]](), {}
    account = [f"{listing(sites.latent)}: latent, so the prior"]

    def outputs(*values: jax.Array) -> Any:
        run = sites.run(dict(zip(sorted(sites.latent), values)))
        terms = _terms(run, sites)
        for index, (place, likelihood, _) in enumerate(run.calls):
            later = (name for name in list(run.sites)[place:] if name in terms)
            name = next(later, "likelihood")
            calls.append((f"{name}_{index}" if name in dict(calls) else name, likelihood))
        return terms, [core_of(x).structure.flatten(params) for _, x, params in run.calls]

    example = {name: np.full(leaf.shape, 0.5) for name, leaf in sorted(sites.latent.items())}
    frozen = freeze(outputs, *jax.eval_shape(lambda: list(example.values())))
    terms, arguments = jax.tree.unflatten(frozen.tree, frozen.outputs)

    def value_of(value: Any, params: Mapping[str, Any]) -> Any:
        return frozen.value_of(value, *(params[name] for name in example))

    for (name, likelihood), flat in zip(calls, arguments):
        parts[name] = likelihood
        adapters[name] = lambda params, flat=flat: Flat(
            *(jnp.asarray(value_of(x, params)) for x in flat)
        )
        account += [f"{name}: its own {likelihood!r}"]
    for site, (term, observed) in terms.items():
        name = f"rest of {site}" if site in parts else site
        if site in parts and not term.differentiable and not np.any(value_of(term, example)):
            continue
        try:
            if site in sites.latent:
                raise NotByRow("a latent site within a scan or a scale has no prior of its own")
            function, table = by_row(frozen.inputs, term, observed)
        except NotByRow as reason:
            parts[name] = lambda params, term=term: jnp.sum(value_of(term, params))
            account += [f"{name}: a plain factor, as {reason}"]
            continue
        parts[name] = Likelihood(functools.partial(_of_a_row, function), Rows(table), example)
        account += [f"{name}: its terms are independent, so a {parts[name]!r}"]
    if sites.too_large:
        account += [f"{listing(sites.too_large)}: too large to store. Predictive gives them."]

    parts, adapters = (
        {n.replace("/", "."): x for n, x in own.items()} for own in (parts, adapters)
    )
    product = Product.of(parts, list(sites.derived), True, structure, adapters)
    whole = Structure.from_tree(sites.latent | sites.derived)
    density = Density(
        product, Prior(whole, SiteEntries(whole, sites, Run.derived if sites.derived else None))
    )
    _require_agreement(density, theirs, bool(calls))
    likelihoods = {name: x for name, x in parts.items() if isinstance(x, Likelihood)}
    return Converted(density, likelihoods, sites.dims, account)


def _of_a_row(function: Any, params: Mapping[str, Any], row: Any) -> jax.Array:
    return function([params[name] for name in sorted(params)], row)


def _terms(run: Run, sites: Sites) -> dict[str, tuple[jax.Array, jax.Array]]:
    """What each site adds to the log density beyond the prior, and its value."""
    terms = {}
    for name, site in run.sites.items():
        is_own = site["type"] == "sample" and (site["is_observed"] or name in sites.in_a_loop)
        if is_own or (site["type"] == "sample" and site["scale"] is not None):
            law, value, scale = site["fn"], site["value"], site["scale"]
            logs = law.log_prob(value)
            if name in sites.in_a_loop:
                logs = jnp.where(law.support(value), logs, -jnp.inf)
            terms[name] = (
                logs if scale is None else (scale - (not is_own)) * logs,
                jnp.asarray(value),
            )
    return terms


def _numpyros_density(model: Callable[[], Any], structure: Structure) -> Callable[[Any], Any]:
    """Its value and gradient. That compiles on another core, with the data as its arguments."""

    def density(values: dict[str, jax.Array]) -> jax.Array:
        return log_density(handlers.seed(model, 0), (), {}, values)[0]

    zeros = {leaf.name: np.zeros(leaf.shape, leaf.dtype) for leaf in structure.leaves}
    closed = jax.make_jaxpr(jax.value_and_grad(density))(zeros)
    program = quick_jit(
        lambda data, x: jax.core.eval_jaxpr(closed.jaxpr, data, *jax.tree.leaves(x)), 0
    )
    compiled = compile_ahead(program, closed.consts, zeros)
    return lambda values: (compiled.result(), program(closed.consts, values))[1]


@functools.partial(quick_jit, effort=0)
def _ours(density: Density, x: jax.Array) -> tuple[Any, list[jax.Array]]:
    prior, names = density.prior, density.likelihood.structure.as_tree()
    params = prior.constrain(x)[0]

    def total(values: dict[str, jax.Array]) -> jax.Array:
        return prior.unconstrain(values)[1].sum() + density.likelihood.log_likelihood(
            params | values
        )

    values = {name: params[name] for name in names}
    return values, jax.tree.leaves(jax.value_and_grad(total)(values))


def _require_agreement(density: Density, theirs: Callable[[Any], Any], has_calls: bool) -> None:
    """At the first of some points where NumPyro's value and gradient are finite."""
    tolerance = 1e-7 if density.likelihood.dtype == np.float64 else 1e-2
    for x in np.random.default_rng(0).uniform(-1, 1, (8, density.prior.size)):
        values, ours = jax.device_get(
            _ours(density, density.everywhere(x.astype(density.likelihood.dtype)))
        )
        found, expected = (
            np.concatenate(list(map(np.ravel, own)))
            for own in (ours, jax.device_get(theirs(values)))
        )
        if not _distributed.gather(bool(np.isfinite(expected).all()))[0]:
            continue
        scales = 1 + np.append(
            abs(expected[0]), np.full(len(found) - 1, np.abs(expected[1:]).max())
        )
        if _distributed.gather(bool((np.abs(found - expected) <= tolerance * scales).all()))[0]:
            return
        remedy = (
            "Add each Likelihood's value as it is, by numpyro.factor(NAME, likelihood(params))."
        )
        raise ValueError(
            f"The model's log density or its gradient differs from NumPyro's ({found[0]:.10g} "
            f"against {expected[0]:.10g}). "
            + (remedy if has_calls else "Check that it is the same at every call, or report this.")
        )
