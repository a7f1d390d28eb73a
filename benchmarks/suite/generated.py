"""Random problems whose answers are closed forms, or quadratures of one over a hyperparameter.

Where either sampler will do, a coin decides whether the user wants an evidence.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro import distributions as dist
from scipy import special, stats

import likelihood_engine as le

from .problem import Answer, Draws, Moments, Problem, of_function, with_logarithms

_LEAST_BASIN = 1e-3
"""Each mode stands highest in that share of the prior, or nothing but luck could find it."""


def _size(random: np.random.Generator) -> int:
    return round(_log_uniform(random, 2, 30))


def _log_uniform(random: np.random.Generator, low: float, high: float, shape: Any = None) -> Any:
    return np.exp(random.uniform(np.log(low), np.log(high), shape))


def _either(random: np.random.Generator) -> str:
    return str(random.choice(["nuts", "smc"]))


def _design(random: np.random.Generator, rows: int, size: int) -> np.ndarray:
    """An intercept, and correlated columns that nobody has centred or scaled."""
    shared = random.normal(size=(rows, 1)) * random.uniform(0, 2)
    columns = random.normal(size=(rows, size - 1)) + shared + 3 * random.normal(size=size - 1)
    return np.column_stack([np.ones(rows), columns * _log_uniform(random, 1e-2, 1e2, size - 1)])


def linear(random: np.random.Generator) -> Problem:
    """A regression with the vague priors of BUGS."""
    size, rows = _size(random), int(_log_uniform(random, 60, 2000))
    design = _design(random, rows, size)
    truth = random.normal(size=size) / np.sqrt(np.mean(design**2, axis=0))
    y = random.normal(design @ truth, _log_uniform(random, 0.05, 5))

    def posterior() -> le.Posterior:
        def model(p: Any, row: Any) -> jax.Array:
            return norm.logpdf(row["y"], row["x"] @ p["beta"], p["precision"] ** -0.5)

        example = {"beta": np.zeros(size), "precision": 1.0}
        prior = {"beta": dist.Normal(0.0, 1000.0), "precision": dist.Gamma(0.001, 0.001)}
        return le.Posterior(le.Likelihood(model, le.Rows({"x": design, "y": y}), example), prior)

    def answer() -> Answer:
        left, singular, right = np.linalg.svd(design, full_matrices=False)
        along, log_precision = left.T @ y, np.linspace(-10, 12, 8001)
        precision, residual = np.exp(log_precision), np.sum((y - left @ along) ** 2)
        spreads = np.sqrt(1e6 * singular**2 + 1 / precision[:, None])
        logs = stats.norm.logpdf(along, 0, spreads).sum(axis=1) - precision * residual / 2
        logs += (rows - size) / 2 * (log_precision - np.log(2 * np.pi))
        logs += stats.gamma.logpdf(precision, 0.001, scale=1000) + log_precision
        variances = 1 / (precision[:, None] * singular**2 + 1e-6)
        means = variances * precision[:, None] * singular * along
        masses = special.softmax(logs)
        moments = {
            "beta": Moments.on_a_grid(means @ right, masses, variances @ right**2),
            "log precision": Moments.on_a_grid(log_precision, masses),
        }
        return Answer(moments, {}, special.logsumexp(logs, b=log_precision[1] - log_precision[0]))

    return Problem(_either(random), posterior, answer, with_logarithms("precision"))


def saturated(random: np.random.Generator) -> Problem:
    """A Poisson or logistic regression with as many kinds of row as coefficients.

    Under a flat prior each kind's rate is then a Gamma or a Beta. This prior is flat to 1e-4.
    """
    size, is_poisson = _size(random), random.random() < 0.5
    design, repeats = _design(random, size, size), int(random.integers(8, 60))
    if is_poisson:
        y = random.poisson(_log_uniform(random, 0.5, 200, (size, 1)), (size, repeats))
    else:
        y = (random.random((size, repeats)) < random.uniform(0.2, 0.8, (size, 1))).astype(int)
    y[:, :4] = 1, 1, 0, 0  # Otherwise a flat prior could leave the posterior improper.
    ones, zeros = y.sum(axis=1), repeats - y.sum(axis=1)
    if is_poisson:
        means, variances = special.digamma(ones) - np.log(repeats), special.polygamma(1, ones)
        log_integral = np.sum(special.gammaln(ones) - ones * np.log(repeats))
    else:
        means = special.digamma(ones) - special.digamma(zeros)
        variances = special.polygamma(1, ones) + special.polygamma(1, zeros)
        log_integral = special.betaln(ones, zeros).sum()
    inverse = np.linalg.inv(design)
    beta = Moments(inverse @ means, np.sqrt(inverse**2 @ variances))
    width = max(1000.0, 100 * np.hypot(*beta).max())
    log_integral += stats.norm.logpdf(beta.mean, 0, width).sum() - np.linalg.slogdet(design)[1]

    def posterior() -> le.Posterior:
        def model(p: Any, row: Any) -> jax.Array:
            link = row["x"] @ p["beta"]
            return row["y"] * link - (jnp.exp(link) if is_poisson else jax.nn.softplus(link))

        rows = le.Rows({"x": design.repeat(repeats, axis=0), "y": y.ravel()})
        likelihood = le.Likelihood(model, rows, {"beta": np.zeros(size)})
        return le.Posterior(likelihood, {"beta": dist.Normal(0.0, width)})

    return Problem(_either(random), posterior, lambda: Answer({"beta": beta}, {}, log_integral))


def normal_hierarchy(
    sampler: str, y: np.ndarray, errors: np.ndarray, of_mean: float, of_width: float
) -> Problem:
    """In the centred form. The last two are the scales of the hyperparameters' priors."""

    def posterior() -> le.Posterior:
        prior = {
            "mu": dist.Normal(0.0, of_mean),
            "tau": dist.HalfCauchy(of_width),
            "theta": lambda p: dist.Normal(p["mu"], p["tau"]),
        }
        example = {"mu": 0.0, "tau": 1.0, "theta": y}
        return of_function(lambda p: norm.logpdf(y, p["theta"], errors).sum(), prior, example)

    def answer() -> Answer:
        log_tau = np.log(of_width) + np.linspace(-20, 12, 6401)
        tau = np.exp(log_tau)[:, None]
        totals = errors**2 + tau**2
        variance = 1 / (np.sum(1 / totals, axis=1, keepdims=True) + of_mean**-2)
        mu = variance * np.sum(y / totals, axis=1, keepdims=True)
        logs = stats.norm.logpdf(y, mu, np.sqrt(totals)).sum(axis=1, keepdims=True)
        logs += stats.norm.logpdf(mu, 0, of_mean) + np.log(2 * np.pi * variance) / 2
        logs = (logs + stats.halfcauchy.logpdf(tau, 0, of_width)).ravel() + log_tau
        masses, shrinkage = special.softmax(logs), errors**2 / totals
        of_theta = shrinkage * tau**2 + shrinkage**2 * variance
        moments = {
            "mu": Moments.on_a_grid(mu[:, 0], masses, variance[:, 0]),
            "log tau": Moments.on_a_grid(log_tau, masses),
            "theta": Moments.on_a_grid(y + shrinkage * (mu - y), masses, of_theta),
        }
        return Answer(moments, {}, special.logsumexp(logs, b=log_tau[1] - log_tau[0]))

    return Problem(sampler, posterior, answer, with_logarithms("tau"))


def hierarchy(random: np.random.Generator) -> Problem:
    """From groups that say almost nothing to groups that are measured sharply."""
    groups, unit = int(random.integers(6, 29)), _log_uniform(random, 0.01, 100)
    errors = unit * _log_uniform(random, 0.05, 5) * _log_uniform(random, 0.5, 2, groups)
    y = random.normal(unit * (3 * random.normal() + random.normal(size=groups)), errors)
    return normal_hierarchy(_either(random), y, errors, 20 * unit, 2.5 * unit)


def bounds(random: np.random.Generator) -> Problem:
    """Means that press on their bounds, rare events, and the shares of nearly empty categories."""
    size = max(_size(random) // 3, 1)
    measured, errors = random.uniform(-0.2, 1.2, size), _log_uniform(random, 0.03, 0.5, size)
    counts = random.poisson(_log_uniform(random, 0.3, 30, size))
    seen = random.poisson(_log_uniform(random, 0.3, 30, size + 1))

    def log_likelihood(p: Any) -> jax.Array:
        of_means = norm.logpdf(measured, p["mean"], errors).sum()
        of_rates = jnp.sum(counts * jnp.log(p["rate"]) - p["rate"])
        return of_means + of_rates + seen @ jnp.log(p["shares"])

    def answer() -> Answer:
        low, high = -measured / errors, (1 - measured) / errors
        mean, after = stats.truncnorm(low, high, measured, errors), seen + 0.5
        shares = stats.beta(after, after.sum() - after)
        log_rate = special.digamma(counts + 0.5) - np.log(1.1)
        moments = {
            "mean": Moments(mean.mean(), mean.std()),
            "log rate": Moments(log_rate, special.polygamma(1, counts + 0.5) ** 0.5),
            "shares": Moments(shares.mean(), shares.std()),
        }
        of_means = np.log(stats.norm.cdf(high) - stats.norm.cdf(low)).sum()
        of_rates = special.gammaln(counts + 0.5) - (counts + 0.5) * np.log(1.1)
        of_rates += 0.5 * np.log(0.1) - special.gammaln(0.5)
        of_shares = np.sum(special.gammaln(after) - special.gammaln(0.5))
        of_shares += special.gammaln((size + 1) / 2) - special.gammaln(after.sum())
        return Answer(moments, {}, of_means + of_rates.sum() + of_shares)

    prior = {
        "mean": dist.Uniform(0.0, 1.0),
        "rate": dist.Gamma(0.5, 0.1),
        "shares": dist.Dirichlet(np.full(size + 1, 0.5)),
    }
    example = {"mean": errors, "rate": errors, "shares": np.full(size + 1, 1 / (size + 1))}
    posterior = functools.partial(of_function, log_likelihood, prior, example)
    return Problem(_either(random), posterior, answer, with_logarithms("rate"))


def heavy_tails(random: np.random.Generator) -> Problem:
    """A correlated Student-t. It is judged in normal scores, since it may have no variance."""
    size, degrees = _size(random), _log_uniform(random, 2, 8)
    scales, centre = _log_uniform(random, 0.1, 10, size), 5 * random.normal(size=size)
    root = random.normal(size=(size, 2 * size))
    root *= (scales / np.linalg.norm(root, axis=1))[:, None]
    law = dist.MultivariateStudentT(degrees, centre, np.linalg.cholesky(root @ root.T))
    reach = 1e4

    def quantities(draws: Draws) -> Draws:
        return {"score": stats.norm.ppf(stats.t.cdf(draws["x"], degrees, centre, scales))}

    prior = {"x": dist.Uniform(-reach, reach)}
    return Problem(
        _either(random),
        lambda: of_function(lambda p: law.log_prob(p["x"]), prior, {"x": centre}),
        lambda: Answer({"score": Moments(0.0, 1.0)}, {}, -size * np.log(2 * reach)),
        quantities,
    )


def _log_terms(x: np.ndarray, weights: np.ndarray, centres: np.ndarray, widths: Any) -> np.ndarray:
    return stats.norm.logpdf(x[..., None, :], centres, widths).sum(axis=-1) + np.log(weights)


def normal_mixture(
    weights: np.ndarray, centres: np.ndarray, widths: np.ndarray, reach: float
) -> Problem:
    """Of modes that do not overlap, and lie at least five widths within a uniform prior."""

    def log_likelihood(p: Any) -> jax.Array:
        return jax.nn.logsumexp(norm.logpdf(p["x"], centres, widths).sum(axis=1), b=weights)

    def quantities(draws: Draws) -> Draws:
        terms = _log_terms(draws["x"], weights, centres, widths)
        return {**draws, "mode": special.softmax(terms, axis=-1)}

    moments = {"x": Moments.on_a_grid(centres, weights, widths**2)}
    answer = Answer(moments, {"mode": weights}, -centres.shape[1] * np.log(2 * reach))
    prior = {"x": dist.Uniform(-reach, reach)}
    posterior = functools.partial(of_function, log_likelihood, prior, {"x": centres[0]})
    return Problem("smc", posterior, lambda: answer, quantities)


def mixture(random: np.random.Generator) -> Problem:
    """Two to four modes, of widths as unequal as leaves each a basin."""
    size, count = _size(random), int(random.integers(2, 5))
    weights = 0.1 + (1 - 0.1 * count) * random.dirichlet(np.ones(count))
    centres = random.uniform(-7, 7, (count, size))
    shrinkage = _log_uniform(random, 0.05, 1, (count, 1))
    shape = 0.5 * _log_uniform(random, 0.3, 1, size)
    points = random.uniform(-10, 10, (round(20 / _LEAST_BASIN), size))
    for _ in range(30):
        highest = _log_terms(points, weights, centres, shape * shrinkage).argmax(axis=1)
        if np.bincount(highest, minlength=count).min() >= _LEAST_BASIN * len(points):
            break
        shrinkage **= 0.8
    return normal_mixture(weights, centres, shape * shrinkage, 10.0)


def regimes(random: np.random.Generator) -> Problem:
    """The sign of one parameter chooses between two fits, of very unequal widths."""
    size, share = _size(random), random.uniform(0.2, 0.8)
    centres = random.normal(0, 0.5, (2, size - 1))
    widths = 0.2 * _log_uniform(random, 0.3, 1, size - 1) * [[1], [_log_uniform(random, 0.05, 0.5)]]
    fits = stats.norm.logpdf(centres, 0, np.hypot(1, widths)).sum(axis=1)
    offsets = np.log([1 - share, share]) - fits

    def log_likelihood(p: Any) -> jax.Array:
        logs = norm.logpdf(p["y"], centres, widths).sum(axis=1) + offsets
        return norm.logpdf(jnp.abs(p["s"]), 1, 0.1) + jnp.where(p["s"] > 0, logs[1], logs[0])

    variances = widths**2 / (1 + widths**2)
    y = Moments.on_a_grid(centres / (1 + widths**2), np.array([1 - share, share]), variances)
    answer = Answer({"y": y}, {"narrow": share}, stats.norm.logpdf(1, 0, np.hypot(1, 0.1)))
    prior = {"s": dist.Normal(), "y": dist.Normal()}
    return Problem(
        "smc",
        lambda: of_function(log_likelihood, prior, {"s": 1.0, "y": centres[0]}),
        lambda: answer,
        lambda draws: {**draws, "narrow": draws["s"] > 0},
    )


_FAMILIES = linear, saturated, hierarchy, bounds, heavy_tails, mixture, regimes
_OF_EACH = 8


def problems(seed: int) -> dict[str, Callable[[], Problem]]:
    def made(family: int, number: int) -> Problem:
        return _FAMILIES[family](np.random.default_rng([seed, family, number]))

    return {
        f"{family.__name__}-{seed}.{number}": functools.partial(made, index, number)
        for index, family in enumerate(_FAMILIES)
        for number in range(_OF_EACH)
    }
