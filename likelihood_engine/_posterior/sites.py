"""A NumPyro model's sites, and its latent ones as the entries of a prior."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_uniform

from .._data.params import Leaf, Structure
from .._engine import quick_jit
from .._likelihood import Likelihood, core_of, standing_in
from .bounds import Imputed
from .entries import Entries, shaped
from .loops import with_free_coordinates
from .supports import with_whole_mixtures

_LARGEST_DERIVED = 10_000


class Run(NamedTuple):
    sites: dict[str, Any]
    returned: Any
    calls: list[tuple[int, Likelihood, Any]]
    """Each call of one of our likelihoods, which gave zero: the sites before it, and its params."""
    mapped: Collection[str]
    """The sites that are made from free coordinates."""

    def derived(self) -> dict[str, Any]:
        """The deterministic sites, and any further parameters of those likelihoods."""
        values = {n: x["value"] for n, x in self.sites.items() if x["type"] == "deterministic"}
        values |= {name: self.sites[name]["value"] for name in self.mapped}
        for _, likelihood, params in self.calls:
            given = core_of(likelihood).structure.by_name(params)
            values = {name: x for name, x in given.items() if name not in self.sites} | values
        return values


class _Enough(Exception):
    pass


class Sites:
    """Of a model of no arguments.

    Attributes:
        latent: Each one's ``Leaf``.
        derived: The same for what ``Run.derived`` gives, but for those that are ``too_large``.
        in_a_loop: The flat priors of the latent sites within a ``scan``. Each step's prior depends
            on the steps before it, so their density is a factor.
        mapped: Those within a ``scan`` whose bounds depend on parameters. In ``model`` they are
            made from further latent sites, and are not latent themselves.
        dims: The names of each site's axes, as far as plates give them.
    """

    def __init__(self, model: Callable[[], Any]) -> None:
        self.model = model
        self.mapped = set[str]()
        derived = jax.eval_shape(self._survey)
        if unbounded := self._settle_bounds_in_loops():
            self.model = with_free_coordinates(model, unbounded)
            self.mapped = set(unbounded)
            derived = jax.eval_shape(self._survey)
            self._settle_bounds_in_loops()
        if not self.latent:
            raise ValueError("The model has no latent site. Give it one, with numpyro.sample.")
        self.too_large = [
            name
            for name, x in derived.items()
            if math.prod(x.shape) > _LARGEST_DERIVED and name not in self.mapped
        ]
        kept = {n: x for n, x in derived.items() if n not in self.too_large}
        self.derived = {n: Leaf(n, x.shape, x.dtype) for n, x in kept.items()}

    def run(self, values: Mapping[str, Any], choose: Any = None, seed: Any = 0) -> Run:
        """``choose`` gives the value of each other latent site, from the site."""
        calls = list[Any]()
        trace = handlers.trace()

        def noted(likelihood: Likelihood, params: Any) -> jax.Array:
            calls.append((len(trace.trace), likelihood, params))
            return jnp.zeros(())

        def chosen(site: dict[str, Any]) -> Any:
            is_open = self._is_latent(site) and site["name"] not in values
            return choose(site) if choose and is_open else None

        returned = None
        outermost = handlers.substitute(substitute_fn=chosen)
        with contextlib.suppress(_Enough), standing_in(noted), trace, outermost:
            returned = handlers.substitute(handlers.seed(self.model, seed), values)()
        return Run(trace.trace, returned, calls, self.mapped)

    def _survey(self) -> Any:
        self.latent: dict[str, Leaf] = {}
        self.in_a_loop: dict[str, dist.Distribution] = {}
        self.dims: dict[str, list[str | None]] = {}
        self._with_traced_bounds: list[str] = []
        run = self.run({}, init_to_uniform)
        for name, site in run.sites.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(
                    f"The plate {name!r} is subsampled, which would give another density at each "
                    "call. Leave out subsample_size: the rows are shared out over the devices."
                )
            if site["type"] in ("sample", "deterministic") and hasattr(site["value"], "shape"):
                rank = site["value"].ndim - getattr(site.get("fn"), "event_dim", 0)
                self.dims[name] = plates_along(site, site["value"].shape, rank)
            if self._is_latent(site):
                self._note_latent(name, site)
        return {n: jnp.asarray(x) for n, x in run.derived().items() if eqx.is_array_like(x)}

    def _note_latent(self, name: str, site: dict[str, Any]) -> None:
        law = site["fn"]
        shape = jnp.shape(site["value"])
        if law.is_discrete:
            raise ValueError(
                f"The latent site {name!r} is discrete, and the samplers are continuous. Sum it "
                "out, as dist.MixtureSameFamily does, or observe it."
            )
        self.latent[name] = Leaf(name, shape, jnp.dtype(jnp.result_type(float)))
        if site.get("_control_flow_done"):
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(law.support))
            support = dist.constraints.real if is_traced else law.support
            self.in_a_loop[name] = dist.ImproperUniform(support, (), shape)
            self._with_traced_bounds += [name] * is_traced

    def _settle_bounds_in_loops(self) -> dict[str, tuple[int, ...]]:
        """A loop hides even constant bounds, so they are found by running it at two points.

        Returns the shapes of the coordinates of those sites whose bounds differ between the two.
        """

        def supports(key: jax.Array) -> dict[str, Any]:
            sites = self.run({}, init_to_uniform, key).sites
            return {name: sites[name]["fn"].support for name in self._with_traced_bounds}

        if not self._with_traced_bounds:
            return {}
        program = quick_jit(supports, effort=0)
        varying = {}
        first, second = (jax.device_get(program(jax.random.key(seed))) for seed in (0, 1))
        for name, support in first.items():
            shape = self.latent[name].shape
            if all(map(np.array_equal, jax.tree.leaves(support), jax.tree.leaves(second[name]))):
                self.in_a_loop[name] = dist.ImproperUniform(support, (), shape)
            else:
                varying[name] = dist.biject_to(support).inverse_shape(shape)
        return varying

    def _is_latent(self, site: dict[str, Any]) -> bool:
        is_drawn = site["type"] == "sample" and not site["is_observed"]
        return is_drawn and site["name"] not in self.mapped


def plates_along(site: dict[str, Any], shape: tuple[int, ...], rank: int) -> list[str | None]:
    """The plate of each axis of an array whose first ``rank`` axes are the site's batch."""
    plates = {rank + x.dim: x for x in site.get("cond_indep_stack", ())}
    return [
        plates[axis].name if axis in plates and plates[axis].size == size else None
        for axis, size in enumerate(shape)
    ]


def without_masks(law: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """The distribution inside any masks, and which entries of the batch those leave."""
    is_kept = True
    while isinstance(law, dist.ExpandedDistribution | dist.MaskedDistribution):
        if isinstance(law, dist.MaskedDistribution):
            is_kept = is_kept & law._mask  # noqa: SLF001
        law = law.base_dist
    return law, is_kept


class SiteEntries(Entries):
    """``rest`` gives the parameters that are no latent sites, from a ``Run``."""

    def __init__(
        self, structure: Structure, sites: Sites, rest: Callable[[Run], dict[str, Any]] | None
    ) -> None:
        self.structure = structure
        self._sites = sites
        self._rest = rest

    def visit(self, choose: Callable[[Leaf, dist.Distribution], jax.Array]) -> dict[str, jax.Array]:
        latent = self._sites.latent
        values = {name: choose(latent[name], law) for name, law in self._sites.in_a_loop.items()}

        def of_site(site: dict[str, Any]) -> jax.Array:
            leaf = latent[site["name"]]
            law = shaped(leaf, with_whole_mixtures(site["fn"]))
            # For obs_mask, NumPyro makes an observed site and this one.
            stem, _, ending = leaf.name.rpartition("_")
            if ending == "unobserved" and f"{stem}_observed" in self._sites.dims:
                inner, is_missing = without_masks(law)
                law = Imputed(inner.expand(law.batch_shape), is_missing)
            values[leaf.name] = choose(leaf, law)
            if len(values) == len(latent) and self._rest is None:
                raise _Enough  # The work on the data plays no part in the prior.
            return values[leaf.name]

        run = self._sites.run(dict(values), of_site)
        values = (self._rest(run) if self._rest else {}) | values
        return self.structure.by_name(self.structure.from_names(values))


def as_a_prior(model: Callable[[], Any], wanted: Structure) -> tuple[Sites, dict[str, Leaf], Any]:
    """For a model that returns such parameters: its sites, the hyperparameters, and ``rest``."""
    sites = Sites(model)
    names = {leaf.name for leaf in wanted.leaves}

    def rest(run: Run) -> dict[str, Any]:
        for name in (n for n, x in run.sites.items() if x["type"] == "sample"):
            if (
                run.sites[name]["is_observed"]
                or run.sites[name]["scale"] is not None
                or name in sites.in_a_loop
            ):
                raise ValueError(
                    f"The prior's site {name!r} is observed, scaled or in a scan. Use Posterior."
                    "from_numpyro, and end the model with numpyro.factor(NAME, likelihood(params))."
                )
        if jax.tree.structure(run.returned) != wanted.tree:
            raise ValueError(wanted.mismatch(run.returned, "What the prior returns"))
        given = dict(zip((leaf.name for leaf in wanted.leaves), jax.tree.leaves(run.returned)))
        for name in (
            n for n in names & sites.latent.keys() if given[n] is not run.sites[n]["value"]
        ):
            raise ValueError(
                f"The prior returns something other than its site {name!r} under that name. "
                "Rename the site."
            )
        return run.derived() | given

    others = {n: x for n, x in (sites.latent | sites.derived).items() if n not in names}
    return sites, others, rest
