"""The numbers that papers quote."""

import json

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import problems
import pytest
import xarray as xr
from numpyro.distributions import Normal
from oracle import assert_close, mesh
from popsummary.popresult import PopulationResult
from scipy import stats

import likelihood_engine as le
from benchmarks import workloads
from likelihood_engine import analysis, gw
from likelihood_engine._inference.protocol import Draws
from likelihood_engine._inference.result import build_result
from likelihood_engine._posterior import density_of

A = workloads.GWTC3_POINT


def result_at(*points):
    draws = {name: (("chain", "draw"), [[p[name] for p in points]]) for name in points[0]}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(draws)})


@pytest.fixture(scope="module")
def mock():
    return workloads.simulated("gwtc3", 6, 300, 3000)


def built_on(work, model, params=A, **options):
    return workloads.Workload(model, params, work.events, work.found, work.generated).likelihood(
        mesh=mesh(1), **options
    )


def stored_rate(likelihood):
    density = density_of(le.Posterior(likelihood, A | {"lamb": Normal(0.0, 1.0)}))
    drawn = Draws(np.full((1, 1, 1), A["lamb"]), {}, {})
    return build_result(density, drawn, [0], {})["posterior"]["rate"]


def test_a_rate_has_its_unit_however_the_model_is_wrapped(mock):
    def parts(p, s):
        return gw.power_law_peak(p, s) + gw.redshift_power_law(s["redshift"], p["lamb"], 2.3)

    def blend(p, s):
        other = gw.power_law_peak(p, s) + gw.power_law(s["redshift"], 1.0, 0.0, 2.3)
        return jnp.logaddexp(parts(p, s), other) - np.log(2)

    def per_merger(model):
        built = built_on(mock, model)
        rate = stored_rate(built)
        return rate.values * np.exp(built.diagnostics(A).log_selection), rate.attrs["units"]

    counts, unit = per_merger(blend)
    assert unit == "per unit of the injections' time"
    for model in (gw.gwtc3, lambda p, s: jax.jit(gw.gwtc3)(p, s), parts):
        found, unit = per_merger(model)
        assert unit == "Gpc^-3 yr^-1"
        assert_close(found, counts / gw.power_law_volume(A["lamb"], 2.3))


@pytest.mark.slow
def test_a_wrapped_gwpopulation_redshift_law_gives_the_unit_too(mock):
    import gwpopulation

    gwpopulation.set_backend("jax")
    theirs = gw.from_gwpopulation(gwpopulation.models.redshift.PowerLawRedshift(z_max=2.3))
    ours = stored_rate(
        built_on(mock, lambda p, s: gw.redshift_power_law(s["redshift"], p["lamb"], 2.3))
    )
    found = stored_rate(built_on(mock, theirs))
    assert found.attrs == ours.attrs
    np.testing.assert_allclose(found, ours, 0.01)


@pytest.mark.slow
def test_the_mass_curve_and_the_rates_of_a_rate_density(mock, tmp_path):
    def model(p, s):
        return gw.gwtc3(p, s) + jnp.log(17 * gw.power_law_volume(p["lamb"], 2.3))

    built, result = built_on(mock, model, poisson=True), result_at(A)
    rates = gw.merger_rates(built, result, redshift=0.2)
    total, mass = 17 * 1.2**2.7, rates.curves["dR/dm1"]
    np.testing.assert_allclose(
        [rates.rate[0], mass.integral()[0], rates.curves["dR/dq"].integral()[0]], total, 0.005
    )
    np.testing.assert_allclose(mass.at([7, 10, 35])[0] / total, [0.10384, 0.10468, 0.011221], 0.005)
    np.testing.assert_allclose(mass.percentile([1, 50, 99])[0], [6.374, 10.250, 44.326], 0.005)
    np.testing.assert_allclose(mass.integral(6.374, 10.25), 0.49 * total, 0.005)
    np.testing.assert_allclose(
        rates.curves["R(z)"].at([0, 1, 2.2])[0], 17 * np.array([1, 2, 3.2]) ** 2.7, 0.005
    )
    assert "Gpc^-3 yr^-1" in repr(rates)
    assert (
        analysis.plot_curves(rates.curves, labels=rates.labels)[1].get_ylabel().startswith("dR/dm1")
    )

    result["sample_stats"] = xr.Dataset(
        dict.fromkeys(
            ["total_log_likelihood", "likelihood_variance", "lp"], result["posterior"]["lamb"]
        )
    )
    stored = analysis.with_curves(result, rates.curves, rates.labels)
    settings = density_of(le.Posterior(built, A | {"lamb": Normal()})).likelihood.settings()
    stored.attrs |= {"format_version": 2, "settings": json.dumps(settings)}
    stored.to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
    with pytest.warns(UserWarning, match="no reweighted samples"):
        gw.write_popsummary(le.io.read_result(tmp_path / "result.nc"), tmp_path / "summary.h5")
    read = PopulationResult(str(tmp_path / "summary.h5"))
    assert read.get_hyperparameter_samples(hyperparameters=["mmax"]).item() == 87
    (x,), (rate,) = read.get_rates_on_grids("mass_1")
    np.testing.assert_allclose(np.diff(x), x[1] - x[0])
    np.testing.assert_allclose(rate.sum() * (x[1] - x[0]), 17, 0.005)
    np.testing.assert_allclose(x[np.searchsorted(rate.cumsum() / rate.sum(), 0.99)], 44.326, 0.005)


@pytest.mark.slow
def test_curves_of_a_model_whose_spins_follow_the_mass_ratio(mock):
    def spins(p, s):
        mean = 0.2 + 1.5 * (1 - s["mass_ratio"])
        return sum(gw.truncated_normal(s[name], mean, 0.1, 0.0, 1.0) for name in ("a_1", "a_2"))

    built = built_on(mock, lambda p, s: gw.power_law_peak(p, s) + spins(p, s))
    result = result_at(A)
    curves = analysis.population_curves(built, result)
    np.testing.assert_allclose(
        curves["mass_1_source"].at([7, 10, 35])[0], [0.10384, 0.10468, 0.011221], 0.01
    )
    # The samples' mass ratios stop at 0.25. The tail below that needs both spins high at once.
    grid = {"mass_1_source": np.array([[50.0], [80.0]]), "mass_ratio": np.linspace(1e-4, 1, 5000)}
    direct = np.exp(
        jnp.vectorize(lambda *x: gw.power_law_peak(A, dict(zip(grid, x))))(*grid.values())
    )
    np.testing.assert_allclose(curves["mass_1_source"].at([50, 80])[0], direct.mean(axis=1), 0.01)
    given = analysis.conditional_density(
        built, result, "a_1", given={"mass_ratio": 0.8, "mass_1_source": 20}
    )
    np.testing.assert_allclose(
        given.at([0.4, 0.5, 0.7])[0], stats.norm.pdf([0.4, 0.5, 0.7], 0.5, 0.1), 0.01
    )


def test_a_joint_density_beyond_the_samples():
    law = stats.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]])
    tables = [dict(zip("xyz", np.random.default_rng(0).uniform(-1, 1, (3, 200))))]

    def model(p, s):
        pair = jax.scipy.stats.multivariate_normal.logpdf(
            jnp.stack([s["x"], s["y"]]), law.mean, p["a"] * law.cov
        )
        return pair + jax.scipy.stats.laplace.logpdf(s["z"])

    built = le.Likelihood(model, le.Events(tables, log_ref_prior=0.0), {"a": 1.0})
    surface = analysis.joint_density(built, result_at({"a": 1.0}), "x", "y")
    expected = law.pdf(np.stack(np.meshgrid(surface.x, surface.y, indexing="ij"), axis=-1))
    np.testing.assert_allclose(surface.density[0], expected, 0.002)
    assert analysis.plot_surface(surface, ("x", "y")).get_xlabel() == "x"


@pytest.mark.slow
def test_the_published_rate_from_the_published_draws(real_data):
    work = workloads.real(real_data / "gwtc3")
    with h5py.File(real_data / "gwtc3" / "injections.h5") as file:
        options = {"total": work.generated, "time": float(file["analysis_time"][()])}
    prior = {"log_ref_prior": lambda table: table["log_prior"]}
    found = le.Injections(work.found, **prior, **options)
    built = le.Likelihood(
        gw.gwtc3, le.Events(work.events, **prior), A, selection=found, mesh=mesh(1)
    )
    table = le.io.read_table(real_data / "gwtc3" / "published_posterior.h5", columns=list(A))
    points = [{name: x[row] for name, x in table.items()} for row in range(0, 11_469, 120)]
    rates = gw.merger_rates(built, result_at(*points), redshift=0.2)
    assert abs(np.median(rates.rate) / 28.3 - 1) < 0.15


def unnormalised(p, s):
    """The taper takes a part of the power law away, and the rate rises beyond its law."""
    mass, z = s["mass_1_source"], s["redshift"]
    masses = gw.power_law(mass, -p["alpha"], 4.0, 100.0) + gw.taper(mass, 4.0, 6.0)
    return masses + gw.redshift_power_law(z, p["lamb"], 2.3) + 2 * jnp.log1p(z)


def test_the_result_the_rates_and_the_export_agree_for_a_model_that_is_not_normalised(
    mock, tmp_path
):
    posterior = le.Posterior(built_on(mock, unnormalised), A | {"lamb": Normal(0.0, 1.0)})
    result = problems.result_at(posterior, {"lamb": np.full(400, 0.5)})
    mass = np.linspace(4, 100, 100_001)
    shape = np.exp(gw.power_law(mass, -A["alpha"], 4.0, 100.0) + gw.taper(mass, 4.0, 6.0))
    exposure = np.exp(result["sample_stats"]["log_selection"].values) * gw.power_law_volume(
        0.5, 2.3
    )
    counts = np.random.default_rng([0]).gamma(6, size=400)
    stored = result["posterior"]["rate"]
    np.testing.assert_allclose(stored, counts * np.trapezoid(shape, mass) / exposure, 0.005)
    assert stored.attrs["units"] == "Gpc^-3 yr^-1"
    rates = gw.merger_rates(posterior.likelihood, result, redshift=0.0, draws=40)
    np.testing.assert_allclose(rates.rate.mean() / 6, stored.mean() / counts.mean(), 0.01)

    result = analysis.with_curves(result, rates.curves, rates.labels)
    gw.write_popsummary(result, tmp_path / "a.h5", likelihood=posterior.likelihood)
    file = PopulationResult(str(tmp_path / "a.h5"), verbose=False)
    (x,), values = file.get_rates_on_grids("mass_1")
    rows = file.get_hyperparameter_samples(hyperparameters=["rate"])[:, 0]
    np.testing.assert_allclose(values.sum(axis=1) * (x[1] - x[0]), rows, 1e-6)
    percentiles = [
        np.interp(0.99, np.cumsum(y) / y.sum(), own) for y, own in [(values[0], x), (shape, mass)]
    ]
    np.testing.assert_allclose(*percentiles, 0.005)
    assert file.get_reweighted_event_samples().shape[2] == len(rows) == 40
    assert file.get_reweighted_injections().shape[2] == 40


@pytest.mark.filterwarnings("ignore:.*has no")
def test_an_export_of_more_names_than_an_attribute_usually_holds(tmp_path):
    posterior = problems.of_function(lambda p: p["a"].sum(), {"a": Normal()}, {"a": np.zeros(5000)})
    gw.write_popsummary(problems.result_at(posterior, {"a": np.eye(2, 5000)}), tmp_path / "a.h5")
    file = PopulationResult(str(tmp_path / "a.h5"), verbose=False)
    assert file.get_hyperparameter_samples(hyperparameters=["a[1]", "a[4999]"])[1].tolist() == [
        1,
        0,
    ]
