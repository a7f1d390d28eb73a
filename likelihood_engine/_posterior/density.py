"""The posterior density on the unconstrained vector, as a module that carries its samples."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .. import _distributed
from .._data.params import Flat
from .._engine import compile_ahead, quick_jit
from .._likelihood import Core, Detail, Summary
from .centring import Centring
from .lockstep import leaders
from .points import to_params
from .prior import Prior
from .product import Product

BATCH, _LARGEST_BATCH = 32, 2**13
"""Points are evaluated a batch at a time, so that one compiled program serves every count."""
_COST_OF_A_LAUNCH = 2**26
"""A batch of this cost takes a few milliseconds, beside which its launch is short."""
_COST_OF_A_COORDINATE = 2**10
_MOST_EVENT_TERMS = 2**20
"""In one batch. Larger arrays get fresh pages from the system at every call, which is slow."""


class Evaluation(NamedTuple):
    log_likelihood: Any
    """Of all the likelihoods and factors together."""
    summaries: list[Summary]
    diagnostics: list[Any]
    """Each likelihood's ``Diagnostics``, or None."""
    factors: dict[str, Any]
    log_prior: Any
    values: dict[str, Any]
    """The parameters by name."""

    @property
    def log_density(self) -> Any:
        return self.log_prior + self.log_likelihood


class Density(eqx.Module):
    """Pass it to ``jit`` as an argument, so that its samples are not copied into the program."""

    likelihood: Product
    prior: Prior = eqx.field(static=True)
    batch: int = eqx.field(static=True, default=BATCH)
    is_led: bool = eqx.field(static=True, default=False)
    """Whether it is taken at the leading process's point, whatever the others give."""

    @property
    def fingerprint(self) -> str:
        """Of the prior and the factors."""
        return self.prior.fingerprint + "".join(x.fingerprint for _, x in self.likelihood.factors)

    def led(self) -> "Density":
        """For a sampler that runs ``in_lockstep``."""
        return dataclasses.replace(self, is_led=jax.process_count() > 1)

    def fingerprints(self) -> dict[str, str | None]:
        """A hash of each of the user's functions."""
        product = self.likelihood
        hashes: dict[str, Any] = {f"factor/{name}": x.fingerprint for name, x in product.factors}
        for name, core in zip(product.names, product.cores):
            hashes |= product.keyed(name, core.fingerprints())
        return hashes | {"prior": self.prior.density_fingerprint}

    def require_enough_digits(self, point: np.ndarray) -> None:
        """In float32, refuse samples whose rounding matters at that point of the posterior."""
        product = self.likelihood
        if product.dtype != np.float64:
            with _distributed.failing_together():
                params = jax.device_get(to_params(self.prior, np.asarray(point)))
                for core in product.cores:
                    core.require_enough_digits(product.own(core, params))

    def in_large_batches(self) -> "Density":
        """For evaluations of many thousands of points, which should fill an accelerator."""
        batch = min(max(BATCH, _power_of_two_within(_COST_OF_A_LAUNCH / self.cost)), _LARGEST_BATCH)
        return dataclasses.replace(self, batch=batch)

    @property
    def cost(self) -> float:
        """A call's time on these devices, as the numbers that one core computes in it."""
        cores = self.likelihood.cores
        likelihoods = sum(core.work() / core.host.plan.layout.cores for core in cores)
        return likelihoods + _COST_OF_A_COORDINATE * self.prior.size

    @property
    def work(self) -> float:
        """The numbers that a call computes. Unlike its cost, that is the same on any devices."""
        likelihoods = sum(core.work() for core in self.likelihood.cores)
        return likelihoods + _COST_OF_A_COORDINATE * self.prior.size

    def __call__(self, x: jax.Array) -> jax.Array:
        x = leaders(self.likelihood.mesh, x) if self.is_led else x
        params, log_prior = self.prior.constrain(x)
        total = log_prior + self.likelihood.log_likelihood(params)
        return jnp.where(log_prior == -jnp.inf, -jnp.inf, total)

    def in_centring(self, y: jax.Array, centring: Centring | None) -> tuple[jax.Array, jax.Array]:
        """The log density of those coordinates, and the point in the prior's own."""
        x, log_jacobian = self.prior.from_centring(y, centring)
        return self(x) + log_jacobian, x

    def everywhere(self, arrays: Any) -> Any:
        """The leading process's host arrays, on all of the samples' devices."""
        return _distributed.replicate(_distributed.from_leader(arrays), self.likelihood.mesh)

    def evaluations(self, points: np.ndarray, detail: Detail = "few") -> Iterator[Evaluation]:
        """Everything about each of the points, on the host, a batch at a time."""
        cores = self.likelihood.cores
        details, size = self._planned(detail)
        for start in range(0, len(points), size):
            batch = points[start : start + size]
            padded = self.everywhere(np.resize(batch, (size, self.prior.size)))
            evaluation = _distributed.from_leader(jax.device_get(_evaluate(self, padded, details)))
            evaluation = jax.tree.map(operator.itemgetter(slice(len(batch))), evaluation)
            named = [d and core.named(d) for core, d in zip(cores, evaluation.diagnostics)]
            yield evaluation._replace(diagnostics=named)

    def _planned(self, detail: Detail) -> tuple[tuple[bool, ...], int]:
        """Which likelihoods give their terms, and a batch whose terms take little memory."""
        # The terms of few events always come, so that one compiled program serves every use.
        # So do those of few rows, but for large batches, where they would slow many calls.
        details = tuple(
            core.is_covered_by(detail) or (core.has_few_terms and self.batch <= BATCH)
            for core in self.likelihood.cores
        )
        terms = sum(core.formula.events for core in compress(self.likelihood.cores, details))
        return details, min(self.batch, _power_of_two_within(_MOST_EVENT_TERMS / max(terms, 1)))

    def compile_ahead(self, detail: Detail = "few") -> Any:
        """Begin on the program of ``evaluate``. Ask for the ``result`` before using that."""
        details, size = self._planned(detail)
        points = np.zeros((size, self.prior.size), self.likelihood.dtype)
        return compile_ahead(_evaluate, self, self.everywhere(points), details)

    def evaluate(self, points: np.ndarray, detail: Detail = "few") -> Evaluation:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.evaluations(points, detail))

    def at(self, point: np.ndarray) -> Evaluation:
        """One point, with every likelihood's diagnostics."""
        alone = dataclasses.replace(self, batch=1)
        point = point[None].astype(self.likelihood.dtype)
        return jax.tree.map(lambda x: x[0], alone.evaluate(point, "all"))

    def sets_of(self, core: Core, values: dict[str, np.ndarray]) -> Flat:
        """One likelihood's parameter sets on the host, from an ``Evaluation``'s ``values``."""

        def flat(one: dict[str, jax.Array]) -> Flat:
            params = self.likelihood.own(core, self.prior.structure.from_names(one))
            return core.structure.flatten(params)

        with jax.set_mesh(None):
            return jax.device_get(quick_jit(jax.vmap(flat), effort=0)(values))

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return _distributed.from_leader(np.asarray(_gradients(self, self.everywhere(points))))

    def compiled_gradients(self, points: jax.Array) -> Any:
        """The program behind ``gradients``, which takes the density and such points."""
        return _gradients.lower(self, points).compile()

    def compile_prior_draws(self) -> Any:
        """Begin on the program of ``prior_draws``, as ``compile_ahead`` does."""
        return compile_ahead(_prior_draws, self.prior, np.zeros((self.batch, 2), np.uint32))

    def prior_draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        words = random.integers(2**32, size=(count, 2), dtype=np.uint32)
        batches = np.resize(words, (-(-count // self.batch), self.batch, 2))
        return np.concatenate([_prior_draws(self.prior, batch) for batch in batches])[:count]


def _power_of_two_within(most: float) -> int:
    return 2 ** int(np.log2(max(most, 1)))


@functools.partial(quick_jit, effort=1, static_argnums=2)
def _evaluate(density: Density, points: jax.Array, details: tuple[bool, ...]) -> Evaluation:
    def one(x: jax.Array) -> Evaluation:
        params, log_prior = density.prior.constrain(x)
        product = density.likelihood
        pairs = [x.summary(product.own(x, params), each) for x, each in zip(product.cores, details)]
        summaries = [pair[0] for pair in pairs]
        diagnostics = [pair[1] for pair in pairs]
        factors = product.log_factors(params)
        values = density.prior.structure.by_name(params)
        total = sum(
            [*(x.log_likelihood for x in summaries), *factors.values()], jnp.zeros((), x.dtype)
        )
        return Evaluation(total, summaries, diagnostics, factors, log_prior, values)

    return jax.vmap(one)(points)


@quick_jit
def _gradients(density: Density, points: jax.Array) -> jax.Array:
    return jax.vmap(jax.grad(lambda x: density(x)))(points)


@functools.partial(quick_jit, effort=0, static_argnums=0)
def _prior_draws(prior: Prior, words: jax.Array) -> jax.Array:
    return jax.vmap(prior.draw_with)(words)
