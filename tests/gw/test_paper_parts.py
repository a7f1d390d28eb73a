"""Effective spins, cosmologies, fields and the mass gap, each against an independent number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.cosmology import FlatwCDM, Planck15
from numpyro.distributions import LogNormal
from oracle import assert_close
from scipy import integrate, stats

import likelihood_engine as le
from likelihood_engine import gw


@pytest.mark.parametrize(
    ("part", "at", "gradient"),
    [
        (lambda a: gw.truncated_normal(1.0, a, 1.0, 0.0, np.inf), 0.0, 0.202115),
        (lambda a: gw.truncated_normal(1.0, 0.0, a, -np.inf, np.inf), 2.0, -0.375),
        (lambda a: gw.power_law(2.0, a, 1.0, np.inf), -2.35, -0.047594),
        (lambda a: gw.power_law(0.5, a, 0.0, 1.0), 1.0, -0.193147),
        (lambda a: gw.power_law(2.0, -2.0, a, np.inf), 1.0, 1.0),
        (lambda a: gw.broken_power_law(0.5, 0.0, -2.0, a, 0.0, np.inf), 2.0, -0.5),
    ],
)
def test_gradients_with_open_ends(part, at, gradient):
    assert_close(jax.grad(part)(at), gradient, 1e-6)


def test_a_power_law_that_cannot_be_normalised_has_no_weight():
    for slope, low, high in [
        (-1.0, 1.0, np.inf),
        (1.0, 1.0, np.inf),
        (-1.0, 0.0, 3.0),
        (-2.0, 0.0, np.inf),
    ]:
        assert gw.power_law(2.0, slope, low, high) == -np.inf


@pytest.mark.parametrize(("q", "a_max"), [(0.5, 1.0), (1.0, 0.8), (0.1, 0.99)])
def test_isotropic_priors_against_random_spins(q, a_max):
    assert_close(
        np.exp(gw.chi_eff_prior(0.0, q, a_max)), (1 + q) * (2 - np.log(q)) / 2 / a_max, 1e-6
    )
    random = np.random.default_rng(0)
    a, cos = random.uniform(0, a_max, (2, 10**6)), random.uniform(-1, 1, (2, 10**6))
    sin = np.sqrt(1 - cos**2)
    chi_eff = (a[0] * cos[0] + q * a[1] * cos[1]) / (1 + q)
    chi_p = np.maximum(a[0] * sin[0], q * (3 + 4 * q) / (4 + 3 * q) * a[1] * sin[1])
    x, y = (np.arange(200) + 0.5) / 100 - 1, (np.arange(200) + 0.5) / 200
    joint = np.exp(gw.chi_eff_chi_p_prior(x[:, None], y, q, a_max)) / 20_000
    counted = np.histogram2d(chi_eff, chi_p, 10, [(-1, 1), (0, 1)])[0] / 10**6
    np.testing.assert_allclose(joint.reshape(10, 20, 10, 20).sum(axis=(1, 3)), counted, atol=8e-4)
    alone = np.exp(gw.chi_eff_prior(x, q, a_max)) / 100
    np.testing.assert_allclose(alone.reshape(10, 20).sum(axis=1), counted.sum(axis=1), atol=1.2e-3)


def test_isotropic_priors_at_known_points_in_numpy_and_in_jax():
    for wrap in (lambda f: f, jax.jit):
        assert_close(np.exp(wrap(gw.chi_eff_prior)(0.3, 0.5)), 0.677, 3e-3)
        assert_close(np.exp(wrap(gw.chi_eff_chi_p_prior)(0.1, 0.4, 0.5)), 2.62, 0.01)
    assert gw.chi_eff_prior(0.9, 0.5, 0.8) == gw.chi_eff_chi_p_prior(0.1, 1.1, 0.5) == -np.inf


def test_the_joint_normal_and_the_spin_that_follows_the_mass_ratio():
    law = stats.multivariate_normal([0.7, 0.1], [[0.09, -0.036], [-0.036, 0.04]])
    kept = integrate.dblquad(lambda y, x: law.pdf([x, y]), -1, 1, 0, 1)[0]
    assert_close(
        gw.effective_spins(0.2, 0.3, 0.7, 0.3, 0.1, 0.2, -0.6),
        law.logpdf([0.2, 0.3]) - np.log(kept),
        1e-7,
    )
    mean, width = 0.2 - 0.5 * 0.3, 10 ** (-0.5 + 0.4 * 0.3)
    expected = stats.truncnorm.logpdf(0.1, (-1 - mean) / width, (1 - mean) / width, mean, width)
    assert_close(gw.effective_spin_by_mass_ratio(0.1, 0.8, 0.2, -0.5, -0.5, 0.4), expected)


def test_cosmologies_against_astropy():
    z, theirs = np.geomspace(1e-3, 12, 30), FlatwCDM(H0=55.0, Om0=0.2, w0=-1.4)
    distance, volume = (
        theirs.luminosity_distance(z).value,
        theirs.differential_comoving_volume(z).value,
    )

    def ours(*numbers):
        cosmology = gw.Cosmology(*numbers)
        return (
            cosmology.luminosity_distance(z),
            cosmology.redshift(distance),
            cosmology.log_comoving_volume(z),
        )

    for function, tolerance in [(ours, 1e-6), (jax.jit(ours), 5e-6)]:
        np.testing.assert_allclose(function(55.0, 0.2, -1.4)[:2], [distance, z], tolerance)
        assert_close(function(55.0, 0.2, -1.4)[2], np.log(4e-9 * np.pi * volume), tolerance)
    for name, known in [("Planck15", Planck15), (gw.Cosmology(55.0, 0.2, -1.4), theirs)]:
        area = integrate.quad(
            lambda z, c=known: c.differential_comoving_volume(z).value * (1 + z), 0, 2
        )[0]
        assert_close(gw.power_law_volume(2.0, 2.0, name), 4e-9 * np.pi * area, 1e-7)


def test_the_siren_model_against_gwpopulations_cosmo_model():
    import gwpopulation
    from gwpopulation.experimental.cosmo_models import CosmoModel

    def mass(dataset, slope):
        return (slope - 1) * dataset["mass_1"] ** -slope

    def source(p, s, cosmology):
        density = gw.power_law(s["mass_1_source"], -p["slope"], 1.0, np.inf)
        return density + gw.redshift_power_law(s["redshift"], p["lamb"], 2.3, cosmology)

    gwpopulation.set_backend("numpy")
    redshift = gwpopulation.models.redshift.PowerLawRedshift(z_max=2.3, cosmo_model="FlatwCDM")
    params = {"slope": 2.5, "lamb": 2.0, "H0": 80.0, "Om0": 0.25, "w0": -0.8}
    data = {
        "mass_1_detector": np.array([20.0, 60.0, 90.0]),
        "luminosity_distance": np.array([300.0, 2e3, 8e3]),
    }
    theirs = CosmoModel([mass, redshift], cosmo_model="FlatwCDM").prob(dict(data), **params)
    built = le.Likelihood(gw.spectral_siren(source), le.Rows(data), params, kernel="compiled")
    assert_close(built(params), np.log(theirs).sum(), 1e-4)
    for name, slope in jax.grad(built)(params).items():
        above, below = (built(params | {name: params[name] + h}) for h in (1e-6, -1e-6))
        assert_close(slope, (above - below) / 2e-6, 1e-5)


@pytest.mark.parametrize(("matter", "w0"), [(0.25, -0.8), (0.05, -2.0), (0.95, -0.3)])
def test_a_wrapped_cosmo_model_keeps_its_values(matter, w0):
    import gwpopulation
    from gwpopulation.experimental.cosmo_models import CosmoModel

    def built(backend):
        gwpopulation.set_backend(backend)
        law = gwpopulation.models.redshift.PowerLawRedshift(z_max=2.3, cosmo_model="FlatwCDM")
        return CosmoModel([law], cosmo_model="FlatwCDM")

    params = {"lamb": 2.0, "H0": 80.0, "Om0": matter, "w0": w0}
    data = {"luminosity_distance": np.array([3.0, 300.0, 2e3, 8e3])}
    theirs = built("numpy").prob(dict(data), **params)
    ours = jax.jit(jax.vmap(gw.from_gwpopulation(built("jax")), (None, 0)))(params, data)
    np.testing.assert_allclose(ours, np.log(theirs), rtol=0, atol=1e-10)


def test_the_distances_of_a_universe_with_little_matter_against_quadrature():
    import gwpopulation
    from scipy.integrate import quad
    from wcosmo.astropy import FlatwCDM

    from likelihood_engine.gw._gwpopulation import _Distances

    gwpopulation.set_backend("jax")
    ours = _Distances(FlatwCDM(H0=80.0, Om0=0.02, w0=-2.5))
    for z in 0.001, 0.5, 2.3:
        exact = quad(lambda z: (0.02 * (1 + z) ** 3 + 0.98 * (1 + z) ** -4.5) ** -0.5, 0, z)[0]
        ratio = ours.comoving_distance(z) / ours.hubble_distance  # They may have units.
        np.testing.assert_allclose(getattr(ratio, "value", ratio), exact, rtol=1e-10)


def test_the_gap_model_against_its_formula():
    p = {
        "alpha_1": 2.2,
        "alpha_2": 1.5,
        "gap_low": 2.2,
        "gap_high": 6.0,
        "gap_depth": 0.9,
        "beta": 1.9,
    }
    p |= {"mmin": 1.15, "mmax": 55.0, "eta_gap": 50.0, "eta_min": 50.0, "eta_max": 5.0}

    def one(m):
        dip = 1 - 0.9 / (1 + (2.2 / m) ** 50) / (1 + (m / 6) ** 50)
        return (
            (m / 2.2) ** -np.where(m < 2.2, 2.2, 1.5)
            * dip
            / (1 + (1.15 / m) ** 50)
            / (1 + (m / 55) ** 5)
        )

    m = np.geomspace(1, 100, 200_001)
    norm = np.trapezoid(
        one(m) / m**1.9 * integrate.cumulative_trapezoid(one(m) * m**1.9, m, initial=0), m
    )
    for mass, q in [(1.5, 0.9), (4.0, 0.4), (30.0, 0.5)]:
        expected = np.log(one(mass) * one(q * mass) * q**1.9 * mass / norm)
        assert_close(
            gw.power_law_dip_break(p, {"mass_1_source": mass, "mass_ratio": q}), expected, 1e-4
        )
    assert gw.power_law_dip_break(p, {"mass_1_source": 1.5, "mass_ratio": 0.5}) == -np.inf


def test_binned_densities():
    heights, edges = np.log([[1.0, 2.0], [3.0, 4.0]]), ([0.0, 1.0, 3.0], [0.0, 0.5, 2.0])
    total = 0.5 + 3 + 3 + 12
    assert_close(gw.binned((3.0, 0.2), edges, heights), np.log(3 / total))
    assert_close(gw.binned(0.5, edges[0], heights[0], normalised=False), 0.0)
    assert gw.binned((3.1, 0.2), edges, heights) == -np.inf
    with pytest.raises(ValueError, match="one more than its bins"):
        gw.binned(0.5, edges[0], np.zeros(3))


@pytest.mark.parametrize("correlation", [1.0, 0.7])
def test_the_field_prior_is_the_normal_that_its_neighbours_define(correlation):
    places = np.indices((3, 4)).reshape(2, -1).T
    neighbours = np.abs(places[:, None] - places).sum(axis=2) == 1
    precision = correlation * (np.diag(neighbours.sum(1)) - neighbours) + (1 - correlation) * (
        np.eye(12) - 1 / 12
    )
    law = stats.multivariate_normal(np.full(12, 2.0), 0.25 * np.linalg.pinv(precision) + 9)
    field = np.random.default_rng(0).normal(size=(3, 4))
    assert_close(
        gw.field_prior((3, 4), 0.5, 2.0, 3.0, correlation).log_prob(field),
        law.logpdf(field.ravel()),
    )
    # In a sampler's coordinates the field is independent of its roughness.
    flat = le.Likelihood(lambda p, x: 0 * jnp.sum(p["h"]) * x, le.Rows([1.0]), {"h": field})
    prior = {"h": lambda p: gw.field_prior((3, 4), p["tau"], 2.0, 3.0, correlation)}
    posterior = le.Posterior(flat, prior, hyperparameters={"tau": LogNormal(0.0, 1.0)})
    x = np.linspace(-1, 1, 13)
    assert_close(-posterior.potential_fn(x), stats.norm.logpdf(x).sum())
    assert_close(posterior.from_params(posterior.to_params(x)), x)


def test_marginal_events_against_their_closed_form():
    def model(rate, s):
        return jnp.log(rate) + 0 * s["x"]

    p_astro = np.array([1.0, 0.9, 0.5, 0.2, 0.99])
    events = le.Events([{"x": [0.0]}] * 5, log_ref_prior=0.0, event_data={"p_astro": p_astro})
    events = gw.marginal_events(model, events, 2.0)
    built = le.Likelihood(
        model, events, 2.0, selection=jnp.log, poisson=True, event_term=gw.signal_or_noise
    )
    result = le.sample(
        le.Posterior(built, LogNormal(1.0, 1.0)),
        sampler="smc",
        key=jax.random.key(0),
        progress=False,
    )
    rate = np.linspace(1e-3, 40, 40_000)[:, None]
    signal = p_astro * rate / 2
    weights = (
        np.prod(signal + 1 - p_astro, axis=1)
        * np.exp(-rate[:, 0])
        * stats.lognorm.pdf(rate[:, 0], 1, 0, np.e)
    )
    expected = weights @ (signal / (signal + 1 - p_astro)) / weights.sum()
    np.testing.assert_allclose(gw.signal_probability(result), expected, atol=0.01)
