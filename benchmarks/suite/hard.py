"""Posteriors on which some release has given a wrong answer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro import distributions as dist
from scipy import special, stats

import likelihood_engine as le

from .generated import normal_hierarchy, normal_mixture
from .problem import Answer, Draws, Moments, Problem, of_function, with_logarithms


def _on_a_line(grid: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, float]:
    """The masses at an even grid, and the log of the integral."""
    return special.softmax(logs), special.logsumexp(logs) + np.log(grid[1] - grid[0])


def ridges() -> Problem:
    """Each second coordinate lies on a parabola of the one before."""

    def log_likelihood(p: Any) -> jax.Array:
        return norm.logpdf(p["y"], p["x"] ** 2 - 1, 0.2).sum()

    def answer() -> Answer:
        x = np.linspace(-8, 8, 4001)
        logs = stats.norm.logpdf(x) + stats.norm.logpdf(x**2 - 1, 0, np.hypot(1, 0.2))
        masses, log_pair = _on_a_line(x, logs)
        y = Moments.on_a_grid((x**2 - 1) / 1.04, masses, 0.04 / 1.04)
        return Answer({"x": Moments.on_a_grid(x, masses), "y": y}, {}, 3 * log_pair)

    prior = {"x": dist.Normal(), "y": dist.Normal()}
    example = {"x": np.zeros(3), "y": np.zeros(3)}
    return Problem("smc", lambda: of_function(log_likelihood, prior, example), answer)


def funnel() -> Problem:
    """Neal's, in ten dimensions, as a likelihood."""

    def log_likelihood(p: Any) -> jax.Array:
        return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()

    def answer() -> Answer:
        v = np.linspace(-25, 25, 2001)
        logs = stats.norm.logpdf(v, 0, 3) + stats.norm.logpdf(v, 0, 10)
        masses, log_evidence = _on_a_line(
            v, logs + 9 * stats.norm.logpdf(0, 0, np.sqrt(100 + np.exp(v)))
        )
        return Answer({"v": Moments.on_a_grid(v, masses)}, {}, log_evidence)

    prior = {"v": dist.Normal(0.0, 10.0), "x": dist.Normal(0.0, 10.0)}
    example = {"v": 0.0, "x": np.zeros(9)}
    return Problem("smc", lambda: of_function(log_likelihood, prior, example), answer)


def schools() -> Problem:
    """Rubin's eight, in the centred form."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    return normal_hierarchy("smc", y, errors, 5.0, 5.0)


def transits() -> Problem:
    """An offset and a scatter, whose posterior is a tiny part of their prior."""
    times = np.random.default_rng(0).normal(0.3, 0.002, 200)

    def posterior() -> le.Posterior:
        def model(p: Any, time: jax.Array) -> jax.Array:
            return norm.logpdf(time, p["offset"], p["scatter"])

        likelihood = le.Likelihood(model, le.Rows(times), {"offset": 0.3, "scatter": 0.1})
        prior = {"offset": dist.Uniform(0.0, 1.0), "scatter": dist.Uniform(1e-4, 0.5)}
        return le.Posterior(likelihood, prior)

    # The precision is a Gamma(99, rate).
    rate = 100 * times.var()
    log_evidence = special.gammaln(99) - 99 * np.log(rate) - 99.5 * np.log(2 * np.pi)
    moments = {
        "offset": Moments(times.mean(), np.sqrt(rate / 98 / 200)),
        "log scatter": Moments((np.log(rate) - special.digamma(99)) / 2, _trigamma(99) ** 0.5 / 2),
    }
    answer = Answer(moments, {}, log_evidence - np.log(2 * 0.4999 * 200**0.5))
    return Problem("smc", posterior, lambda: answer, with_logarithms("scatter"))


def _trigamma(x: Any) -> Any:
    return special.polygamma(1, x)


def modes() -> Problem:
    """Three of equal mass. The narrowest stands above the others in 5e-5 of the prior."""
    centres = np.array([[-4.0] * 4, [4] * 4, [4, -4] * 2])
    return normal_mixture(np.full(3, 1 / 3), centres, np.array([[1], [0.3], [0.1]]), 10.0)


def core_in_a_halo() -> Problem:
    """A first-order phase transition, which tempering cannot cross (Skilling, 2006)."""
    return normal_mixture(np.array([0.1, 0.9]), np.zeros((2, 10)), np.array([[0.1], [0.01]]), 0.5)


def _narrow_half(width_at: Callable[[Any, Any], Any]) -> Problem:
    """The sign of ``s`` sets the width of nine others. The narrow half holds over half the mass."""

    def log_likelihood(p: Any) -> jax.Array:
        of_s = norm.logpdf(jnp.abs(p["s"]), 1, 0.1)
        return of_s + norm.logpdf(p["y"], 0, width_at(jnp, p["s"])).sum()

    def answer() -> Answer:
        s = np.linspace(-2, 2, 4000)
        logs = stats.norm.logpdf(s) + stats.norm.logpdf(np.abs(s), 1, 0.1)
        logs += 9 * stats.norm.logpdf(0, 0, np.hypot(1, width_at(np, s)))
        masses, log_evidence = _on_a_line(s, logs)
        return Answer(
            {"s": Moments.on_a_grid(s, masses)}, {"narrow": masses @ (s > 0)}, log_evidence
        )

    prior = {"s": dist.Normal(), "y": dist.Normal()}
    return Problem(
        "smc",
        lambda: of_function(log_likelihood, prior, {"s": 1.0, "y": np.zeros(9)}),
        answer,
        lambda draws: {**draws, "narrow": draws["s"] > 0},
    )


def narrow_half() -> Problem:
    return _narrow_half(lambda xp, s: xp.where(s > 0, 0.02, 0.2))


def smooth_narrow_half() -> Problem:
    return _narrow_half(lambda xp, s: 0.11 - 0.09 * xp.tanh(4 * s))


def sparse_shares() -> Problem:
    """Much of the empty category's posterior is within rounding of zero."""
    counts, before = np.array([30.0, 5, 0]), np.full(3, 0.05)
    after = before + counts

    def log_beta(concentrations: np.ndarray) -> float:
        return special.gammaln(concentrations).sum() - special.gammaln(concentrations.sum())

    def posterior() -> le.Posterior:
        prior = {"shares": dist.Dirichlet(before)}
        example = {"shares": np.full(3, 1 / 3)}
        return of_function(lambda p: counts[:2] @ jnp.log(p["shares"][:2]), prior, example)

    first = stats.beta(after[0], after[1:].sum())
    moments = {"first": Moments(first.mean(), first.std())}
    shares = {"is tiny": stats.beta.cdf(1e-6, after[2], after[:2].sum())}

    def quantities(draws: Draws) -> Draws:
        return {"first": draws["shares"][..., 0], "is tiny": draws["shares"][..., 2] < 1e-6}

    answer = Answer(moments, shares, log_beta(after) - log_beta(before))
    return Problem("smc", posterior, lambda: answer, quantities)


def only_successes() -> Problem:
    """Twenty, under a Beta(0.05, 0.05)."""
    prior = {"chance": dist.Beta(0.05, 0.05)}
    shares = {"is certain": stats.beta.cdf(1e-6, 0.05, 20.05)}
    answer = Answer({}, shares, special.betaln(20.05, 0.05) - special.betaln(0.05, 0.05))
    return Problem(
        "smc",
        lambda: of_function(lambda p: 20 * jnp.log(p["chance"]), prior, {"chance": 0.5}),
        lambda: answer,
        lambda draws: {"is certain": draws["chance"] > 1 - 1e-6},
    )


def only_zeros() -> Problem:
    """Ten Poisson counts, under a Gamma(0.001, 0.001)."""
    prior = {"rate": dist.Gamma(0.001, 0.001)}
    shares = {"is tiny": stats.gamma.cdf(1e-100, 0.001, scale=1 / 10.001)}
    answer = Answer({}, shares, 0.001 * np.log(0.001 / 10.001))
    return Problem(
        "smc",
        lambda: of_function(lambda p: -10 * p["rate"], prior, {"rate": 1.0}),
        lambda: answer,
        lambda draws: {"is tiny": draws["rate"] < 1e-100},
    )


def egg_box() -> Problem:
    """Nine equal modes (Feroz, Hobson and Bridges, 2009)."""

    def log_likelihood(p: Any) -> jax.Array:
        return 20 * jnp.cos(p["x"]).sum()

    def answer() -> Answer:
        x = np.linspace(-3 * np.pi, 3 * np.pi, 6000, endpoint=False)
        masses, log_integral = _on_a_line(x, 20 * np.cos(x) - np.log(6 * np.pi))
        shares = {"cell": np.full(9, 1 / 9)}
        return Answer({"x": Moments.on_a_grid(x, masses)}, shares, 2 * log_integral)

    def quantities(draws: Draws) -> Draws:
        cell = (np.round(draws["x"] / (2 * np.pi)) + 1) @ [3, 1]
        return {**draws, "cell": cell[..., None] == np.arange(9)}

    prior = {"x": dist.Uniform(-3 * np.pi, 3 * np.pi)}
    return Problem(
        "smc", lambda: of_function(log_likelihood, prior, {"x": np.zeros(2)}), answer, quantities
    )


def problems() -> dict[str, Callable[[], Problem]]:
    each = [ridges, funnel, schools, transits, modes, core_in_a_halo, narrow_half]
    each += [smooth_narrow_half, sparse_shares, only_successes, only_zeros, egg_box]
    return {problem.__name__: problem for problem in each}
