"""Hierarchical priors as people write them."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro import distributions as dist
from oracle import mesh
from problems import assert_follows, of_function
from scipy import stats

import likelihood_engine as le
from likelihood_engine import gw
from likelihood_engine._inference.diagnostics import summarise
from likelihood_engine._inference.mcmc import evaluator
from likelihood_engine._inference.mcmc.geometry import Geometry
from likelihood_engine._inference.mcmc.mass_matrix import MassMatrix
from likelihood_engine._posterior import Centring, density_of

pytestmark = pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
OPTIONS = {"key": jax.random.key(0), "progress": False}
SCALES = {"mu": dist.Normal(0.0, 5.0), "tau": dist.HalfCauchy(5.0)}


class Tabulated:
    def __init__(self, grid, weights):
        self.grid, self.below = grid, (np.cumsum(weights) - weights / 2) / weights.sum()

    def cdf(self, x):
        return np.interp(x, self.grid, self.below)


@pytest.mark.parametrize(
    ("law", "shape"),
    [
        (lambda p: dist.Normal(p["mu"], p["tau"]), (2, 3)),
        (lambda p: dist.LogNormal(p["mu"], p["tau"] * jnp.arange(1, 4)).to_event(1), (3,)),
        (lambda p: dist.GaussianRandomWalk(p["tau"], 70), (2, 70)),
        (lambda p: dist.GaussianRandomWalk(p["tau"], 64), (64,)),
        (lambda p: gw.field_prior((3, 4), p["tau"], p["mu"], 1.0), (3, 4)),
    ],
)
def test_the_change_of_coordinates_has_its_inverse_and_its_jacobian(law, shape):
    prior = {"mu": dist.Normal(0.0, 1.0), "tau": dist.Uniform(0.2, 2.0), "x": law}
    example = {"mu": 0.0, "tau": 1.0, "x": np.ones(shape)}
    prior = density_of(of_function(lambda _: 0.0, prior, example)).prior
    assert prior.sets_a_width.tolist() == [False, True, *[False] * (prior.size - 2)]
    y, value, root = np.random.default_rng(0).normal(size=(3, prior.size))

    @jax.jit
    def facts(centring):
        x, log_jacobian = prior.from_centring(y, centring)
        matrix = jax.jacfwd(lambda y: prior.from_centring(y, centring)[0])(y)
        log_density = prior.constrain(x)[1] + log_jacobian
        return log_jacobian, matrix, prior.to_centring(x, centring)[:2], log_density

    log_jacobian, matrix, (back, again), _ = facts(Centring(value, root**2))
    np.testing.assert_allclose([log_jacobian, again], np.linalg.slogdet(matrix)[1], atol=1e-9)
    np.testing.assert_allclose(back, y, atol=1e-9)
    # With no data it is the non-centred form, in which the prior is a standard normal.
    np.testing.assert_allclose(facts(Centring.none(prior.size))[3], stats.norm.logpdf(y).sum())


def test_a_prior_with_no_hierarchy_keeps_its_coordinates():
    prior = {"a": dist.Normal(0.0, 1.0), "b": lambda p: dist.Normal(jnp.ones(()), 2.0)}
    posterior = of_function(lambda _: 0.0, prior, {"a": 0.0, "b": 0.0})
    assert not density_of(posterior).prior.is_centred.any()


@pytest.mark.parametrize("sampler", ["nuts", pytest.param("hmc", marks=pytest.mark.slow)])
def test_schools_with_poor_sharp_and_mixed_measurements(sampler):
    """No one form suits the last: the poor ones need to be non-centred, and the sharp centred."""
    y, poor = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    prior = SCALES | {"theta": lambda p: dist.Normal(p["mu"], p["tau"])}
    mu, tau = np.meshgrid(np.linspace(-25, 30, 441), np.exp(np.linspace(-12, 5, 681)))
    for errors in (poor, poor / 1000, np.where(np.arange(8) < 2, 0.01, poor)):
        rows = le.Rows({"y": y, "error": errors, "school": np.arange(8)})

        def model(p, row):
            return norm.logpdf(row["y"], p["theta"][row["school"]], row["error"])

        likelihood = le.Likelihood(model, rows, {"mu": 0.0, "tau": 1.0, "theta": y})
        chains = {"chains": 16, "draws": 500} if sampler == "hmc" else {"draws": 2000}
        posterior = le.Posterior(likelihood, prior)
        result = le.sample(posterior, sampler=sampler, **chains, **OPTIONS)
        grid = stats.norm.pdf(y, mu[..., None], np.hypot(errors, tau[..., None])).prod(axis=2)
        grid *= stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * tau
        assert_follows(result["posterior"]["tau"], Tabulated(tau[:, 0], grid.sum(axis=1)))
        assert_follows(result["posterior"]["mu"], Tabulated(mu[0], grid.sum(axis=0)))
        # One warm-up can end on a length that is several times the usual, so five are judged.
        short = {"sampler": sampler, "progress": False} | chains | {"draws": 50}
        with warnings.catch_warnings(action="ignore", category=le.ConvergenceWarning):
            runs = [le.sample(posterior, key=jax.random.key(seed), **short) for seed in range(5)]
        assert np.median([run["sample_stats"]["n_steps"].mean() for run in runs]) < 25


def test_a_funnel_is_followed_to_its_neck_and_lp_is_in_the_users_coordinates():
    prior = {"v": dist.Normal(0.0, 3.0), "x": lambda p: dist.Normal(0.0, jnp.exp(p["v"] / 2))}
    posterior = of_function(lambda _: 0.0, prior, {"v": 0.0, "x": np.zeros(9)})
    result = le.sample(posterior, **OPTIONS)
    v, x = (result["posterior"][name].values for name in ("v", "x"))
    assert_follows(v, stats.norm(0, 3))
    assert_follows(x[..., 4] * np.exp(-v / 2), stats.norm)
    expected = stats.norm.logpdf(v, 0, 3) + stats.norm.logpdf(x, 0, np.exp(v / 2)[..., None]).sum(2)
    np.testing.assert_allclose(result["sample_stats"]["lp"], expected, atol=1e-7)


@pytest.mark.slow
def test_a_walk_of_free_roughness_under_poor_and_sharp_measurements(long_chains):
    random, steps, roughness = np.random.default_rng(0), np.arange(200), np.geomspace(0.01, 1, 600)
    walk, shape = random.normal(0, 0.1, 200).cumsum(), 1 + np.minimum.outer(steps, steps)
    prior = {"rough": dist.LogUniform(0.01, 1.0)}
    prior["x"] = lambda p: dist.GaussianRandomWalk(p["rough"], 200)
    variances, modes = np.linalg.eigh(shape)
    for error in (1.0, 0.01):
        y = random.normal(walk, error)
        likelihood = le.Likelihood(
            lambda p, row: norm.logpdf(row["y"], p["x"][row["step"]], row["error"]),
            le.Rows({"y": y, "step": steps, "error": np.full(200, error)}),
            {"rough": 0.1, "x": walk},
            mesh=mesh(1),
        )
        result = le.sample(le.Posterior(likelihood, prior), draws=800, **OPTIONS)
        logs = stats.norm.logpdf(
            y @ modes, 0, np.sqrt(np.outer(roughness**2, variances) + error**2)
        )
        weights = np.exp(logs.sum(axis=1) - logs.sum(axis=1).max())
        assert_follows(result["posterior"]["rough"], Tabulated(roughness, weights))
        assert result.attrs["gradient_calls"] < 100 * min(x.effective for x in summarise(result))


@pytest.mark.parametrize(("error", "is_fitted"), [(0.01, True), (np.inf, False)])
def test_the_non_centred_form_is_kept_where_a_fitted_one_ties_the_width_more(error, is_fitted):
    """Without a measurement, the slopes that a centring would be fitted to are only noise."""
    prior = {"tau": dist.LogNormal(0.0, 0.5), "x": lambda p: dist.Normal(0.0, p["tau"])}
    example, random = {"tau": 1.0, "x": np.zeros(400)}, np.random.default_rng(0)
    density = density_of(of_function(lambda p: -jnp.sum((p["x"] / error) ** 2) / 2, prior, example))
    x = random.normal(size=(10, 4, 401))
    x[..., 0] /= 2
    x[..., 1:] /= np.hypot(np.exp(-x[..., :1]), 1 / error)
    gradients = density.gradients(x.reshape(40, 401)).reshape(x.shape).copy()
    gradients[..., 1:] += random.normal(size=(10, 4, 400))
    start = Geometry(density.prior, np.arange(401), MassMatrix.unit(401), Centring.none(401))
    fitted, chosen = (start.recentred(x, gradients, own)[0].centring for own in (False, True))
    assert fitted.precision.any() and chosen.precision.any() == is_fitted


def test_the_draws_do_not_depend_on_how_many_cores_share_the_chains(monkeypatch):
    prior = {"v": dist.Normal(0.0, 1.0), "x": lambda p: dist.Normal(0.0, jnp.exp(p["v"]))}
    model, rows = (lambda p, y: norm.logpdf(y, p["x"].sum())), le.Rows(np.arange(3.0))
    likelihood = le.Likelihood(model, rows, {"v": 0.0, "x": np.zeros(2)}, mesh=mesh(1))
    drawn = []
    for cores in (1, 3):
        monkeypatch.setattr(evaluator, "usable_cores", lambda cores=cores: cores)
        drawn.append(le.sample(le.Posterior(likelihood, prior), **OPTIONS)["posterior"]["x"])
    np.testing.assert_array_equal(*drawn)
