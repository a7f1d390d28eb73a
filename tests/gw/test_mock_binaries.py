"""Mock binaries through the readers and the shipped configs."""

import pathlib

import jax
import numpy as np
import pytest
from oracle import assert_close
from scipy import stats

import likelihood_engine as le
from likelihood_engine import gw
from likelihood_engine._cli.config import read_config
from likelihood_engine._cli.main import main
from likelihood_engine._cli.problem import build_posterior
from likelihood_engine.gw import _mock
from likelihood_engine.gw._coordinates import Coordinates

pytestmark = pytest.mark.slow
CONFIGS = pathlib.Path(__file__).parents[2] / "configs" / "binaries"
SIZES = ["--events", "40", "--samples", "400", "--injections", "20000"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock")
    assert (
        main(["simulate", "--config", str(CONFIGS / "siren.toml"), "--output", str(folder), *SIZES])
        == 0
    )
    return folder


def truth_of(config, posterior):
    known = config.truth | config.fixed
    drawn = posterior.to_params(np.zeros(posterior.dim))
    return {name: float(known[name]) if name in known else x for name, x in drawn.items()}


def population(p, s):
    mass = gw.truncated_normal(s["mass_1_source"], 30.0, 8.0, 5.0, 80.0)
    return (
        mass
        + gw.power_law(s["mass_ratio"], 2.0, 0.1, 1.0)
        + gw.redshift_power_law(s["redshift"], 2.0, 1.5)
    )


def test_the_true_values_have_uniform_ranks_among_the_reweighted_samples(tmp_path):
    """This holds only if the selection, the samples and the reader's prior all agree."""
    random, log_model = np.random.default_rng(0), jax.jit(jax.vmap(lambda s: population(None, s)))
    drawn, _ = _mock.draw_events(log_model, Coordinates(spins=False), 300, random)
    _mock.write_events(drawn, 1000, 1.0, tmp_path / "events", tmp_path / "events.csv", random)
    events, ranks = gw.read_catalogue(tmp_path / "events.csv", tmp_path / "events"), []
    for index in range(300):
        columns, log_prior, _ = events._source.read(index, 0, 1000)
        weights = jax.nn.softmax(log_model(columns) - log_prior)
        ranks.append([weights @ (columns[name] < x[index]) for name, x in drawn.table.items()])
    assert min(stats.kstest(x, "uniform").pvalue for x in np.transpose(ranks)) > 0.002


def test_the_injections_measure_the_selection_of_a_direct_simulation(tmp_path):
    random = np.random.default_rng(0)
    _mock.write_injections(_mock.detect(200_000, random), 2.0, tmp_path / "found.h5", random)
    found = gw.read_injections(
        tmp_path / "found.h5", ifar_threshold=1, snr_threshold=10, spins=False
    )
    columns, log_prior, _ = found._source.read(0, 0, len(found))
    selection = (
        np.exp(jax.vmap(lambda s: population(None, s))(columns) - log_prior).sum() / found.total
    )
    mass = stats.truncnorm(-25 / 8, 50 / 8, 30, 8).rvs(10**6, random)
    q, z = random.uniform(1e-3, 1, 10**6) ** (1 / 3), random.uniform(0, 1.5, 10**6)
    distance = gw.Cosmology(67.9, 0.3065, -1.0).luminosity_distance(z)
    snr = 8 * (mass * (1 + z) * q**0.6 / (1 + q) ** 0.2 / 25) ** (5 / 6) * 2500 / distance
    chance = (
        stats.norm.cdf(np.log(snr / 8) / 0.25) * 1.5 * np.exp(gw.redshift_power_law(z, 2.0, 1.5))
    )
    assert abs(selection / chance.mean() - 1) < 0.02
    assert (found.time, dict(found.found_by)) == (2.0, {"mock_far": 200_000})


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_each_config_builds_on_the_compiled_loop(path, folder):
    config = read_config(path)
    posterior = build_posterior(config, folder)
    assert posterior.likelihood.kernel == "compiled"
    params = {n: x for n, x in truth_of(config, posterior).items() if n != "roughness"}
    assert np.isfinite(posterior.likelihood.diagnostics(params).event_log_likelihood).all()


def test_the_frames_and_cosmologies_of_readers_and_parts_agree(folder):
    def value(model, params, **options):
        events = gw.read_catalogue(folder / "events.csv", folder / "events", spins=False, **options)
        cuts = {"ifar_threshold": 1, "snr_threshold": 10, "spins": False}
        found = gw.read_injections(folder / "injections.hdf5", **cuts, **options)
        return le.Likelihood(model, events, params, selection=found)(params)

    def source(p, s, cosmology):
        mass = gw.power_law(s["mass_1_source"], -2.0, 2.0, 200.0) + gw.power_law(
            s["mass_ratio"], 1.0, 0.01, 1.0
        )
        return mass + gw.redshift_power_law(s["redshift"], p["lamb"], 2.3, cosmology)

    for numbers in [(67.9, 0.3065, -1.0), (90.0, 0.2, -0.7)]:
        params, cosmology = (
            {"lamb": 2.0} | dict(zip(["H0", "Om0", "w0"], numbers)),
            gw.Cosmology(*numbers),
        )
        fixed = value(
            lambda p, s, cosmology=cosmology: source(p, s, cosmology), params, cosmology=cosmology
        )
        assert_close(value(gw.spectral_siren(source), params, frame="detector"), fixed, 1e-6)


@pytest.mark.parametrize("spins", ["chi_eff", "chi_eff_chi_p"])
def test_isotropic_effective_spins_are_the_same_as_no_model_of_spins(folder, spins):
    def isotropic(a, s):
        if spins == "chi_eff":
            return a * s["redshift"] + gw.chi_eff_prior(s["chi_eff"], s["mass_ratio"])
        return a * s["redshift"] + gw.chi_eff_chi_p_prior(s["chi_eff"], s["chi_p"], s["mass_ratio"])

    def terms(model, spins):
        events = gw.read_catalogue(
            folder / "events.csv", folder / "events", spins=spins, ifar_threshold=1e4
        )
        found = gw.read_injections(
            folder / "injections.hdf5", ifar_threshold=1e4, snr_threshold=10, spins=spins
        )

        def with_masses(a, s):
            return model(a, s) - s["mass_1_source"] / 30 + s["mass_ratio"]

        d = le.Likelihood(with_masses, events, 1.0, selection=found).diagnostics(1.0)
        return d.event_log_likelihood, d.log_selection

    def uniform(a, s):
        sizes = sum(gw.power_law(s[f"a_{n}"], 0.0, 0.0, 1.0) for n in (1, 2))
        tilts = sum(jax.scipy.stats.uniform.logpdf(s[f"cos_tilt_{n}"], -1, 2) for n in (1, 2))
        return a * s["redshift"] + sizes + tilts

    assert_close(terms(isotropic, spins), terms(uniform, True))


def test_a_table_chooses_events_and_says_how_to_read_each(tmp_path):
    for name, mass in [("GW190521", 80), ("GW190521_074359", 40), ("GW2", 9)]:
        (tmp_path / f"IGWN-{name}_cosmo.txt").write_text(
            f"mass_1_source mass_2_source redshift\n{mass} 8 0.3\n"
        )
    table = tmp_path / "events.csv"
    table.write_text(
        "Name,FAR,p_astro,distance_prior\nGW190521_074359,<1e-5,0.99,comoving\nGW190521,0.5,0.6,euclidean\n"
        "GW2,3,0.7,comoving\nGW3,9,0.1,comoving\n"
    )
    options = {"files": str(tmp_path / "*.txt"), "spins": False}
    events = gw.read_catalogue(table, ifar_threshold=1, **options)
    assert events.names == ("GW190521_074359", "GW190521")
    alone = gw.read_events(
        tmp_path / "IGWN-GW190521_cosmo.txt", distance_prior="euclidean", spins=False
    )
    assert_close(events._source.read(1, 0, 1), alone._source.read(0, 0, 1))
    assert gw.read_catalogue(table, p_astro_threshold=0.65, **options).names == (
        "GW190521_074359",
        "GW2",
    )
    with pytest.raises(ValueError, match="'GW3' needs one file"):
        gw.read_catalogue(table, **options)
