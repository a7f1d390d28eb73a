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
