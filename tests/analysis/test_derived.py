import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro.distributions import Uniform
from problems import result_at
from scipy import stats

import likelihood_engine as le
from likelihood_engine import analysis


def test_the_density_of_a_function_of_a_sample_against_a_closed_form():
    def model(p, s):
        return sum(norm.logpdf(s[x], p["mu"]) for x in "xyz")

    columns = dict(zip("xyz", np.random.default_rng(0).normal(size=(3, 500))))
    built = le.Likelihood(model, le.Events([columns], log_ref_prior=0.0), {"mu": 0.0})
    result = result_at(
        le.Posterior(built, {"mu": Uniform(-1.0, 1.0)}), {"mu": np.array([0.0, 0.5])}
    )
    derived = {"sum": lambda s: s["x"] + s["y"], "skewed": lambda s: jnp.exp(s["x"] + s["y"])}
    curves = analysis.population_curves(built, result, derived=derived)
    np.testing.assert_allclose(curves["skewed"].integral(), 1, 0.005)
    np.testing.assert_allclose(curves["skewed"].percentile(50), [1, np.e], 0.01)
    curve = curves["sum"]
    np.testing.assert_allclose(
        curve.density, stats.norm.pdf(curve.x, [[0], [1]], 2**0.5), atol=0.005
    )


def test_many_draws_of_tied_columns_keep_their_accuracy_in_the_tails():
    """Only a few of so many draws choose the points of each integral."""

    def model(p, s):
        return norm.logpdf(s["x"], p["mu"], p["width"]) + norm.logpdf(s["y"], p["slope"] * s["x"])

    random = np.random.default_rng(0)
    columns = dict(zip("xy", random.normal(0, 2, (2, 500))))
    draws = dict(zip(["mu", "width", "slope"], random.normal([0, 1, 0.5], 0.15, (300, 3)).T))
    example = {name: x[0] for name, x in draws.items()}
    built = le.Likelihood(model, le.Events([columns], log_ref_prior=0.0), example)
    mu, width, slope = (x[:, None] for x in draws.values())
    y, density = analysis.population_curves(built, draws, draws=300)["y"]
    expected = stats.norm.pdf(y, slope * mu, np.hypot(slope * width, 1))
    is_shown = expected > 1e-5
    np.testing.assert_allclose(density[is_shown], expected[is_shown], 0.01)


def test_the_predictive_check_of_a_function_of_a_sample():
    columns = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 500))))
    built = le.Likelihood(
        lambda p, s: norm.logpdf(s["x"], p["mu"]) + norm.logpdf(s["y"]),
        le.Events([columns] * 3, log_ref_prior=0.0),
        {"mu": 0.0},
        selection=le.Injections(columns, log_ref_prior=0.0, total=900),
    )
    checked = analysis.predictive_check(
        built,
        {"mu": np.zeros(5)},
        key=jax.random.key(0),
        derived={"sum": lambda s: s["x"] + s["y"]},
    )
    np.testing.assert_allclose(checked["sum"], np.add(checked["x"], checked["y"]))
