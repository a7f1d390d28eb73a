import jax
import numpy as np
import pytest
from oracle import assert_close, mesh
from problems import prior_of
from scipy.special import expit, ndtri

import likelihood_engine as le
from benchmarks import workloads
from likelihood_engine import gw

A = workloads.GWTC3_POINT
B = dict(zip(A, [2.5, 0.0, 4.0, 95.0, 0.1, 30.0, 6.0, 2.0, 0.35, 0.04, 0.2, 3.0, 1.0]))
GWTC4_POINT = {
    **{
        "alpha_1": 1.7,
        "alpha_2": 4.5,
        "break_mass": 36.0,
        "mpp_1": 9.8,
        "sigpp_1": 0.7,
        "mpp_2": 33.0,
    },
    **{
        "sigpp_2": 4.0,
        "lam_0": 0.36,
        "lam_1": 0.59,
        "mlow_1": 5.0,
        "delta_m_1": 4.3,
        "mlow_2": 3.5,
    },
    **{
        "delta_m_2": 4.9,
        "beta": 1.2,
        "mu_chi": 0.1,
        "sigma_chi": 0.3,
        "xi_spin": 0.6,
        "mu_spin": 0.3,
    },
    **{"sigma_spin": 0.8, "lamb": 3.2},
}


@pytest.fixture(scope="module")
def catalogue(real_data):
    return workloads.real(real_data / "gwtc3")


def test_gwtc3_reference_values_and_gradient(catalogue):
    built = catalogue.likelihood(mesh=mesh(2))
    for point, expected in [(A, (11.3844, 1.3117)), (B, (-9.6110, 0.5648))]:
        parts = built.diagnostics(point)
        np.testing.assert_allclose([parts.log_likelihood, parts.variance], expected, atol=1e-3)
    for name, slope in jax.grad(built)(A).items():
        above, below = (
            built.diagnostics(A | {name: A[name] + h}).log_likelihood for h in (1e-6, -1e-6)
        )
        assert_close(slope, (above - below) / 2e-6, 1e-5)


def test_gwtc3_compiles_to_one_loop_and_its_gradient_has_no_scatter():
    built = workloads.simulated("gwtc3", 2, 64).likelihood(mesh=mesh(1))
    assert "compiled loop" in repr(built)
    assert "scatter" not in jax.jit(jax.grad(built)).lower(A).as_text()


def test_gwtc4_reference_value(catalogue):
    work = workloads.Workload(
        gw.gwtc4, GWTC4_POINT, catalogue.events, catalogue.found, catalogue.generated
    )
    parts = work.likelihood(mesh=mesh(2)).diagnostics(GWTC4_POINT)
    np.testing.assert_allclose([parts.log_likelihood, parts.variance], (16.3622, 1.1723), atol=1e-3)


@pytest.mark.slow
def test_a_wrapped_gwpopulation_model_keeps_its_value():
    import gwpopulation

    gwpopulation.set_backend("jax")
    models = gwpopulation.models
    factors = [
        models.mass.SinglePeakSmoothedMassDistribution(normalization_shape=(100, 50), cache=False),
        models.spin.iid_spin_orientation_gaussian_isotropic,
    ]
    events = workloads.simulated("gwtc3", events=3, samples=40).events
    expected = 0
    for table in events:
        data = jax.device_put(table | {"mass_1": table["mass_1_source"]})
        mass = factors[0](data, **{name: A[name] for name in factors[0].variable_names})
        expected += np.log(np.mean(mass * factors[1](data, A["xi_spin"], A["sigma_spin"])))
    built = le.Likelihood(gw.from_gwpopulation(*factors), le.Events(events, log_ref_prior=0.0), A)
    assert_close(built(A), expected)
    with pytest.raises(ValueError, match="cache=False"):
        gw.from_gwpopulation(models.mass.SinglePeakSmoothedMassDistribution())


@pytest.mark.parametrize(("entries", "point"), [(gw.gwtc3_prior, A), (gw.gwtc4_prior, GWTC4_POINT)])
def test_priors_are_flat_over_their_regions(entries, point):
    prior = prior_of(point, entries())

    def in_parameters(x):
        params, log_density = prior.constrain(x)
        jacobian = jax.jacfwd(lambda x: jax.numpy.stack(jax.tree.leaves(prior.constrain(x)[0])))(x)
        return params, log_density - jax.numpy.linalg.slogdet(jacobian)[1]

    p, log_density = jax.jit(jax.vmap(in_parameters))(
        ndtri(expit(np.random.default_rng(0).normal(0, 2, (200, prior.size))))
    )
    assert np.ptp(log_density) < 1e-8
    if "mmax" in p:
        total = p["mu_chi"] * (1 - p["mu_chi"]) / p["sigma_chi"] - 1
        assert 1 < np.min(total * np.minimum(p["mu_chi"], 1 - p["mu_chi"])) < 1.05
    else:
        assert (p["mlow_2"] < p["mlow_1"]).all()
        assert (p["lam_0"] + p["lam_1"] < 1).all()
