"""A whole NumPyro model, as a prior, likelihoods on the devices, and plain factors."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._data.events import Rows, holding
from .._data.params import Flat, Structure
from .._data.sources import HeldSource
from .._engine import FrozenFunction, NotByRow, by_row, freeze, quick_jit
from .._likelihood import Likelihood, core_of
from .._messages import listing, stored_name
from .agreement import Agreement
from .density import Density
from .loops import jacobian_site
from .observations import Observed, refuse_missing, refuse_unusable
from .prior import Prior
from .product import Product
from .sites import Run, SiteEntries, Sites, plates_along, without_masks


@dataclasses.dataclass
class Converted:
    density: Density
    likelihoods: dict[str, Likelihood]
    dims: dict[str, list[str | None]]
    observed: dict[str, Observed]
    agreement: Agreement
    account: list[str]
    """Which site went where, and why."""


class _Term(NamedTuple):
    """What a site adds to the log density beyond the prior."""

    logs: Any
    value: Any
    is_kept: Any


def convert(model: Callable[[], Any]) -> Converted:
    sites = Sites(model)
    structure = Structure.from_tree(sites.latent)
    agreement = Agreement(sites.model, structure)
    traced = _Traced(sites)
    parts: dict[str, Any] = {name: likelihood for name, (likelihood, _) in traced.calls.items()}
    adapters = {stored_name(name): adapter for name, (_, adapter) in traced.calls.items()}
    account = [f"{listing(sites.latent)}: latent, so the prior"]
    account += [f"{name}: its own {likelihood!r}" for name, likelihood in parts.items()]
    observed = traced.observed()
    for site, observations in observed.items():
        refuse_missing(site, observations)
    for site, term in traced.terms.items():
        # A factor that holds a likelihood may add something else to it, or nothing.
        name = f"rest of {site}" if site in parts else site
        if site in parts and traced.is_zero(term.logs):
            continue
        parts[name], reason = traced.part(site)
        account += [f"{name}: {reason}"]
        is_rows = isinstance(parts[name], Likelihood)
        if site in observed and not is_rows and site in traced.factors:
            del observed[site]
        elif site in observed and is_rows and len(term.logs.shape) == 1:
            observed[site] = observed[site]._replace(has_a_row_for_each=True)
    if sites.too_large:
        account += [f"{listing(sites.too_large)}: too large to store. Predictive gives them."]

    parts = {stored_name(name): part for name, part in parts.items()}
    product = Product.of(parts, list(sites.derived), True, structure, adapters)
    whole = Structure.from_tree(sites.latent | sites.derived)
    entries = SiteEntries(whole, sites, Run.derived if sites.derived else None)
    density = Density(product, Prior(whole, entries))
    agreement.has_likelihoods = bool(traced.calls)
    tried = agreement.require_somewhere(density)
    if not agreement.is_known:
        values = density.evaluate(tried.astype(product.dtype)).values
        for site, observations in observed.items():
            refuse_unusable(site, observations, values)
    likelihoods = {name: x for name, x in parts.items() if isinstance(x, Likelihood)}
    return Converted(density, likelihoods, sites.dims, observed, agreement, account)


class _Traced:
    """The model, frozen on the whole data as a function of its latent sites.

    Attributes:
        terms: Those of each site that has any, as values of that function.
        calls: Each likelihood that it calls, and the map from the sites to that one's parameters.
        factors: The sites that are no observations, but were made by ``numpyro.factor``.
    """

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self.factors = set[str]()
        self._plates: dict[str, list[str | None]] = {}
        self._event_dims: dict[str, int] = {}
        self._example = {n: np.full(leaf.shape, 0.5) for n, leaf in sorted(sites.latent.items())}
        called: dict[str, Likelihood] = {}

        def outputs(*values: jax.Array) -> Any:
            run = sites.run(dict(zip(self._example, values)))
            terms = {n: self._term(n, x) for n, x in run.sites.items() if self._has_a_term(x)}
            for index, (place, likelihood, _) in enumerate(run.calls):
                later = (name for name in list(run.sites)[place:] if name in terms)
                name = next(later, "likelihood")
                called[f"{name}_{index}" if name in called else name] = likelihood
            return terms, [core_of(x).structure.flatten(params) for _, x, params in run.calls]

        shapes = jax.eval_shape(lambda: list(self._example.values()))
        self._frozen: FrozenFunction = freeze(outputs, *shapes)
        terms, arguments = jax.tree.unflatten(self._frozen.tree, self._frozen.outputs)
        self.terms: dict[str, _Term] = terms
        self.calls = {
            name: (likelihood, functools.partial(self._flat_parameters, flat))
            for (name, likelihood), flat in zip(called.items(), arguments)
        }

    def _is_in_a_loop(self, name: str) -> bool:
        return name in self._sites.in_a_loop or name in self._sites.mapped

    def _has_a_term(self, site: dict[str, Any]) -> bool:
        if site["type"] != "sample":
            return False
        return site["is_observed"] or self._is_in_a_loop(site["name"]) or site["scale"] is not None

    def _term(self, name: str, site: dict[str, Any]) -> _Term:
        law = site["fn"]
        value = site["value"]
        scale = site["scale"]
        logs = law.log_prob(value)
        if self._is_in_a_loop(name):
            logs = jnp.where(law.support(value), logs, -jnp.inf)
        if scale is not None:
            is_in_the_prior = not (site["is_observed"] or self._is_in_a_loop(name))
            logs = (scale - is_in_the_prior) * logs
        inner, is_kept = without_masks(law)
        if isinstance(inner, dist.Unit):
            self.factors.add(name)
        self._plates[name] = plates_along(site, jnp.shape(logs), jnp.ndim(logs))
        self._event_dims[name] = law.event_dim
        return _Term(logs, jnp.asarray(value), jnp.asarray(is_kept))

    def _value_of(self, value: Any, params: Mapping[str, Any]) -> Any:
        return self._frozen.value_of(value, *(params[name] for name in self._example))

    def _sum_of(self, logs: Any, params: Mapping[str, Any]) -> jax.Array:
        return jnp.sum(self._value_of(logs, params))

    def _flat_parameters(self, flat: Flat, params: Mapping[str, Any]) -> Flat:
        return Flat(*(jnp.asarray(self._value_of(x, params)) for x in flat))

    def is_zero(self, logs: Any) -> bool:
        return not logs.differentiable and not np.any(self._value_of(logs, self._example))

    def _is_of_the_prior(self, name: str) -> bool:
        jacobians = map(jacobian_site, self._sites.mapped)
        return name in self._sites.latent or name in self._sites.mapped or name in jacobians

    def part(self, name: str) -> tuple[Any, str]:
        """A site's likelihood or plain factor, and why it is that."""
        logs, value, _ = self.terms[name]
        try:
            if self._is_of_the_prior(name):
                raise NotByRow("a latent site within a scan or a scale has no prior of its own")
            function, table = by_row(self._frozen.inputs, logs, value)
        except NotByRow as reason:
            return functools.partial(self._sum_of, logs), f"a plain factor, as {reason}"
        rows = holding(Rows, HeldSource([f"The site {name!r}"], [table], [0.0]))
        likelihood = Likelihood(functools.partial(_of_a_row, function), rows, self._example)
        return likelihood, f"its terms are independent, so a {likelihood!r}"

    def observed(self) -> dict[str, Observed]:
        sites = {}
        for name, (logs, value, is_kept) in self.terms.items():
            if self._is_of_the_prior(name) or name in self.calls:
                continue
            mask = self._if_data(is_kept)
            mask = np.broadcast_to(True if mask is None else mask, logs.shape)
            data = None if name in self.factors else self._if_data(value)
            if data is not None:
                event_shape = data.shape[data.ndim - self._event_dims[name] :]
                data = np.broadcast_to(data, logs.shape + event_shape)
            function = functools.partial(self._value_of, logs)
            sites[name] = Observed(self._plates[name], mask, data, function, False)
        return sites

    def _if_data(self, value: Any) -> np.ndarray | None:
        """One of the function's values, unless it changes with the parameters."""
        if not value.depends:
            return np.asarray(self._value_of(value, self._example))
        # All that comes out of a loop seems to depend on them.
        program = quick_jit(functools.partial(self._value_of, value), effort=0)
        other = {name: x / 2 for name, x in self._example.items()}
        first = np.asarray(program(self._example))
        second = np.asarray(program(other))
        return first if np.array_equal(first, second, equal_nan=first.dtype.kind == "f") else None


def _of_a_row(function: Any, params: Mapping[str, Any], row: Any) -> jax.Array:
    return function([params[name] for name in sorted(params)], row)
