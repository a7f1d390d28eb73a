"""From the public release's layouts to a popsummary file."""

import pathlib
import re

import h5py
import numpy as np
import pandas as pd
import pytest
from popsummary.popresult import PopulationResult
from scipy import stats

import likelihood_engine as le
from likelihood_engine import analysis
from likelihood_engine._cli.config import read_config
from likelihood_engine._cli.main import main
from likelihood_engine.gw._mock_configs import standard_config

RELEASE = pathlib.Path(__file__).parents[2] / "configs" / "gwtc4_release.toml"
LAYOUTS = [
    ("IGWN-GWTC2p1-v2-{}_PEDataRelease_mixed_cosmo.h5", ["C01:IMRPhenomXPHM", "C01:Mixed"]),
    ("IGWN-GWTC3p0-v2-{}_PEDataRelease_mixed_cosmo.h5", ["C01:IMRPhenomXPHM"]),
    ("IGWN-GWTC4p0-1a206db3d_721-{}-combined_PEDataRelease.hdf5", ["C00:Mixed", "C00:NRSur7dq4"]),
]
SPIN_MODEL = """
import jax.numpy as jnp
from likelihood_engine import gw
def secondary(s):
    return s["mass_1_source"] * s["mass_ratio"]
def unknown(s):
    return s["eccentricity"]
def model(p, s):
    q = s["mass_ratio"]
    chi_eff = (s["a_1"] * s["cos_tilt_1"] + q * s["a_2"] * s["cos_tilt_2"]) / (1 + q)
    masses = gw.power_law(s["mass_1_source"], -2.0, 3.0, 150.0) + gw.power_law(q, 1.0, 0.05, 1.0)
    redshift = gw.redshift_power_law(s["redshift"], p["lamb"], 2.3)
    return masses + redshift + gw.effective_spin(chi_eff, 0.1, 0.15) - jnp.log1p(-chi_eff**2)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A mock under the names, labels and table of the public files. Only the label that the config
    prefers holds the samples."""
    folder = tmp_path_factory.mktemp("release")
    sizes = ["--events", "9", "--samples", "200", "--injections", "6000"]
    assert main(["simulate", "--population", "gwtc4", "--output", str(folder), *sizes]) == 0
    (folder / "samples").mkdir()
    rows = [{"commonName": "GW230630_070659", "far": 0.47}, {"commonName": "GW200105", "far": 4.0}]
    rows += [{"commonName": "GW190814", "far": 1e-5, "mass_2_source": 2.6}]
    for index, path in enumerate(sorted((folder / "events").iterdir())):
        name, (pattern, labels) = f"GW23{index:02}01", LAYOUTS[index % 3]
        with (
            h5py.File(path) as mock,
            h5py.File(folder / "samples" / pattern.format(f"{name}_120000"), "w") as file,
        ):
            for label in labels:
                samples = mock["Mock/posterior_samples"]
                file[f"{label}/posterior_samples"] = samples[: None if label == labels[-1] else 5]
            file["history/creator"], file["version/pesummary"] = "mock", "1.0"
        rows.append({"commonName": name, "far": 1e-5, "mass_2_source": 20.0})
    pd.DataFrame(rows).assign(p_astro=0.99).to_csv(folder / "events.csv", index=False)
    (folder / "injections.hdf5").rename(folder / read_config(RELEASE).injections.file)
    return folder


def run(config, folder, *flags):
    (folder / "run.toml").write_text(config)
    output = str(folder / "run")
    assert main(["run", str(folder / "run.toml"), "--output", output, "--overwrite", *flags]) == 0
    return main(["export", output]), PopulationResult(f"{output}/popsummary.h5", verbose=False)


@pytest.mark.slow
def test_the_release_config_gives_a_file_that_the_lvks_scripts_can_read(
    release, capsys, monkeypatch
):
    monkeypatch.setattr("likelihood_engine.analysis._pipeline._CURVE_DRAWS", 4)
    truth = standard_config("gwtc4").partition("[truth]")[2].partition("\n[")[0]
    fixed = re.sub(r"(?m)^(lamb|beta) = .*$", "", truth)
    status, file = run(f"{RELEASE.read_text()}draws = 150\n[fixed]{fixed}", release)
    said, result = capsys.readouterr().out, le.io.read_result(release / "run/posterior.nc")
    assert status == 0 and "9 events, 1,800 samples" in said and "has no" not in said
    assert "bits to Monte Carlo noise" in (release / "run/report.html").read_text()

    # This is what the LVK's plotting scripts do, to get from their grids to a redshift of 0.2.
    slope, rate = file.get_hyperparameter_samples(hyperparameters=["lamb", "rate"]).T
    for key in ("mass_1", "mass_ratio"):
        (x,), rates = file.get_rates_on_grids(key)
        np.testing.assert_allclose(
            np.trapezoid(rates * 1.2 ** slope[:, None], x), rate * 1.2**slope, 0.01
        )
    (z,), rates = file.get_rates_on_grids("redshift")
    np.testing.assert_allclose(rates[:, z < 1.8], (rate * (1 + z[z < 1.8, None]) ** slope).T, 0.005)
    law = stats.truncnorm(-1 / 3, 3, 0.1, 0.3)
    for key in ("a", "a_1", "a_2"):
        (x,), densities = file.get_rates_on_grids(key)
        np.testing.assert_allclose(densities[0, 5:-5], law.pdf(x[5:-5]), atol=0.02)
    assert {"cos_tilt", "chi_eff"} <= set(file.get_rates_on_grids_keys(verbose=False))

    assert set(file.get_hyperparameter_samples(hyperparameters=["mpp_2"]).ravel()) == {33}
    assert len(file.get_hyperparameter_samples(group="all_draws")) == 600
    assert file.get_metadata("model_names").tolist() == ["gwtc4"]
    assert file.get_metadata("log_evidence") == result.attrs["log_evidence"]
    assert file.get_metadata("log_evidence_error") > 3 * result.attrs["log_evidence_error"]
    ratios = file.get_reweighted_event_samples(events=["GW230101"], parameters=["mass_ratio"])
    with h5py.File(release / "events/MOCK00001.h5") as mock:
        own = mock["Mock/posterior_samples"]["mass_2"] / mock["Mock/posterior_samples"]["mass_1"]
    assert ratios.shape == (1, 1, 4, 1) and np.isclose(ratios.reshape(-1, 1), own).any(axis=1).all()
    assert file.get_reweighted_injections().shape == (9, 1, 4, 7)


@pytest.mark.slow
def test_a_model_that_derives_its_spin_gets_curves_and_what_is_left_out_is_said(
    release, capsys, monkeypatch
):
    monkeypatch.setattr("likelihood_engine.analysis._pipeline._CURVE_DRAWS", 2)
    monkeypatch.setattr("likelihood_engine.analysis._marginals._MOST_POINTS", 1024)
    (release / "spin.py").write_text(SPIN_MODEL)
    config = (
        RELEASE.read_text().partition("[model]")[0]
        + """
    [model]
    function = "spin.py:model"
    [priors]
    lamb = { distribution = "Uniform", low = -2, high = 6 }
    [curves]
    mass_2 = "spin.py:secondary"
    e = "spin.py:unknown"
    [sampler]
    name = "smc"
    seed = 0
    draws = 50
    """
    )
    assert run(config, release, "--no-report")[0] == 1
    assert re.search(r"has no curves.*--config CONFIG\.toml", capsys.readouterr().out, re.DOTALL)
    status, file = run(config, release)
    assert status == 0 and capsys.readouterr().out.count("no curve of 'e', as it needs") == 2
    keys = {"mass_1", "mass_ratio", "redshift", "chi_eff", "mass_2"}
    assert keys <= set(file.get_rates_on_grids_keys(verbose=False))

    random = np.random.default_rng(0)
    q, (a_1, a_2), (c_1, c_2) = (
        random.uniform(0.05**2, 1, 10**6) ** 0.5,
        *(random.uniform(x, 1, (2, 10**6)) for x in (0, -1)),
    )
    chi_eff = (a_1 * c_1 + q * a_2 * c_2) / (1 + q)
    levels, weights = np.array([0.05, 0.5, 0.95]), stats.norm.pdf(chi_eff, 0.1, 0.15)
    weights /= 1 - chi_eff**2
    assert file.get_rates_on_grids("a_1")[0].max() < 1
    (x,), densities = file.get_rates_on_grids("chi_eff")
    expected = np.quantile(chi_eff, levels, weights=weights, method="inverted_cdf")
    np.testing.assert_allclose(
        analysis.Curve(x, densities).percentile(100 * levels)[0], expected, atol=0.01
    )
