"""Files from popsummary's own writer, laid out as the LVK's are."""

import h5py
import numpy as np
import pytest
from popsummary.popresult import PopulationResult

from likelihood_engine import analysis, gw

RANDOM = np.random.default_rng(0)
TABLE = np.c_[RANDOM.normal(3, 1, (50, 2)), np.ones(50), RANDOM.normal(size=50)]
MASSES, REDSHIFTS = np.linspace(5, 100, 400), np.linspace(0, 2, 30)


@pytest.fixture
def published(tmp_path):
    names = ["alpha", "rate", "amax", "log_likelihood"]
    file = PopulationResult(str(tmp_path / "lvk.h5"), hyperparameters=names, verbose=False)
    file.set_hyperparameter_samples(TABLE)
    file.set_rates_on_grids("mass_1", "mass_1", MASSES, 7 * MASSES ** -TABLE[:, :1])
    rates = (1 + REDSHIFTS) ** TABLE[::5, :1]
    file.set_rates_on_grids("redshift", "redshift", REDSHIFTS, rates, np.arange(50)[::5])
    return file


def test_the_draws_and_the_curves_are_those_that_popsummary_reads(published):
    result = gw.read_popsummary(published.fname)
    table = analysis.summary(result)
    assert list(table.index) == ["alpha", "rate"] and result["constant_data"]["amax"] == 1
    drawn = published.get_hyperparameter_samples(hyperparameters=["alpha", "rate"])
    np.testing.assert_allclose(table["median"], np.median(drawn, axis=0))
    curves = analysis.stored_curves(result)
    for ours, theirs in [("dR/dm1", "mass_1"), ("R(z)", "redshift")]:
        (x,), rates = published.get_rates_on_grids(theirs)
        np.testing.assert_array_equal(curves[ours].x, x)
        np.testing.assert_array_equal(curves[ours].density, rates)
    np.testing.assert_allclose(np.trapezoid(curves["mass_1_source"].density, MASSES), 1)
    assert len(analysis.plot_curves(result)) == 3


def test_a_grid_in_two_parameters_is_left_out_aloud(published):
    positions = np.reshape(np.meshgrid([0.0, 1.0], [0.0, 1.0]), (2, -1))
    published.set_rates_on_grids("both", ["a", "b"], positions, np.ones((50, 4)))
    with pytest.warns(UserWarning, match="the grids 'both'"):
        assert len(analysis.stored_curves(gw.read_popsummary(published.fname))) == 3


def test_files_that_are_something_else(published, tmp_path):
    with pytest.raises(ValueError, match=r"absent\.h5 is missing"):
        gw.read_popsummary(tmp_path / "absent.h5")
    assert not (tmp_path / "absent.h5").exists()
    for change, message in [
        ({"hyperparameters": ["alpha"]}, "one column for each name"),
        ({"format_version": 99}, "99"),
    ]:
        with h5py.File(published.fname, "a") as file:
            file.attrs.update(change)
        with pytest.raises(ValueError, match=message):
            gw.read_popsummary(published.fname)
    h5py.File(tmp_path / "empty.h5", "w").close()
    with pytest.raises(ValueError, match="lacks popsummary's hyperparameters"):
        gw.read_popsummary(tmp_path / "empty.h5")
