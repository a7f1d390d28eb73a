"""Files that other samplers and catalogues write."""

import h5py
import numpy as np
import pytest
import xarray as xr
from astropy.table import Table
from oracle import assert_close

import likelihood_engine as le
from likelihood_engine._data.events import source_of
from likelihood_engine.io import read_events, read_table

X = np.random.default_rng(0).normal(size=400)
RISING = np.sort(-np.abs(X))


def first_event(files, column="x", **options):
    """One column, and the weights."""
    source = source_of(read_events(files, log_ref_prior=0.0, **options))
    piece = source.read(0, 0, source.counts[0])
    return piece.columns[column], None if piece.log_weights is None else np.exp(piece.log_weights)


@pytest.mark.parametrize(
    "name", ["ev.dat", "1-ev.dat", "planetev.dat", "renamed.txt", "1-phys_live.points"]
)
def test_multinests_dead_and_live_points_are_refused(tmp_path, name):
    rows = np.transpose([X, RISING, -np.arange(1, 401) / 50, X**0])
    np.savetxt(tmp_path / name, rows, ["%.18E"] * 3 + ["%4d"])
    with pytest.raises(ValueError, match=r"dead or live.*post_equal_weights\.dat"):
        read_events(tmp_path / name, log_ref_prior=0.0)


def test_a_name_that_merely_ends_as_multinests_does_is_read(tmp_path):
    np.savetxt(tmp_path / "10kev.dat", np.transpose([X] * 4))
    assert_close(read_table(tmp_path / "10kev.dat")["column_3"], X)


def test_ultranests_points_are_refused(tmp_path):
    with h5py.File(tmp_path / "copy.h5", "w") as file:
        file["points"], file.attrs["ncalls"] = np.transpose([RISING, RISING, X, X]), 900
    with pytest.raises(ValueError, match=r"dead or live.*equal_weighted_post\.txt"):
        read_events(tmp_path / "copy.h5", log_ref_prior=0.0)


def cosmosis(path, sampler, columns, ending=""):
    settings = "## [section]\n## one\ttwo\tthree\n" * 600
    rows = "".join("\t".join(map(str, row)) + "\n" for row in zip(*columns.values()))
    path.write_text("#" + "\t".join(columns) + f"\n#sampler={sampler}\n{settings}{rows}{ending}")
    return path


def test_a_cosmosis_chain_has_a_burn_in_as_any_other(tmp_path):
    x = np.append(np.linspace(50, 0, 100), X)
    path = cosmosis(tmp_path / "a.txt", "emcee", {"x": x, "prior": 0 * x, "post": -(x**2) / 2})
    with pytest.raises(ValueError, match="begins with its burn-in"):
        first_event(path)
    assert_close(first_event(path, burn_in=0.2)[0], X)


def test_only_the_last_posterior_of_a_nested_cosmosis_run_counts(tmp_path):
    columns = {"x": X[:5], "post": X[:5], "weight": [0.5, 0.5, 0.2, 0.3, 0.5]}
    path = cosmosis(tmp_path / "a.txt", "multinest", columns, "#nsample=3\n#log_z=-1.0\n")
    assert_close(first_event(path), (X[2:5], np.array([0.2, 0.3, 0.5])))
    with pytest.raises(ValueError, match=r"finished posterior.*Leave out burn_in"):
        first_event(path, burn_in=0.2)
    with pytest.raises(ValueError, match="grid sampler, whose rows are no draws"):
        first_event(cosmosis(tmp_path / "b.txt", "grid", {"x": X, "post": X}))


def test_burn_in_is_a_share_of_each_chain_of_any_table(tmp_path):
    np.savetxt(tmp_path / "plain.txt", X, header="x")
    assert_close(first_event(tmp_path / "plain.txt", burn_in=0.25)[0], X[100:])
    drawn = xr.Dataset({"x": (("chain", "draw"), X.reshape(2, -1))})
    drawn.to_netcdf(tmp_path / "chains.nc", engine="h5netcdf", group="posterior")
    frame = drawn.to_dataframe().reset_index()
    frame.to_csv(tmp_path / "chains.csv", index=False)
    for name in ("chains.nc", "chains.csv"):
        assert_close(first_event(tmp_path / name, burn_in=0.25)[0], np.r_[X[50:200], X[250:]])
    frame.rename(columns={"chain": "star"}).to_csv(tmp_path / "long.csv", index=False)
    events = read_events(tmp_path / "long.csv", log_ref_prior=0.0, event_column="star", burn_in=0.5)
    assert (events.names, events.counts.tolist()) == (("0", "1"), [100, 100])


@pytest.mark.parametrize(
    "names", [["2011fe", "2012cg", "15234"], ["15234", "007", "2011fe"], ["GW1", "1e5", "GW2"]]
)
@pytest.mark.parametrize("separator", [",", " "])
def test_names_of_which_some_are_all_digits_are_text(tmp_path, names, separator):
    rows = [("name", "x"), *zip(names, ["0.5", "1.5", "2.5"])]
    (tmp_path / "a.txt").write_text("".join(separator.join(row) + "\n" for row in rows))
    table = read_table(tmp_path / "a.txt")
    assert table["name"].tolist() == names
    built = le.Likelihood(lambda a, row: a[row["name"]] * row["x"], le.Rows(table), np.zeros(3))
    assert_close(built(np.arange(3.0)), np.argsort(np.argsort(names)) @ table["x"])


def test_a_typo_that_passes_for_a_name_is_refused_where_a_model_computes_with_it(tmp_path):
    (tmp_path / "a.csv").write_text("n,x\n12,0.5\n1O,1.5\n7,2.5\n")
    table, message = read_table(tmp_path / "a.csv"), r"a\.csv, line 3: column 'n' holds '1O'"
    with pytest.raises(ValueError, match=message):
        le.Likelihood(lambda a, row: a * row["n"], le.Rows(table), 1.0)
    with pytest.raises(ValueError, match=message):
        le.Events([table], log_ref_prior=0.0)
    with pytest.raises(ValueError, match=message):
        first_event(tmp_path / "a.csv")


@pytest.mark.parametrize("has_names", [True, False])
def test_montepythons_chains_are_one_weighted_event(tmp_path, has_names):
    (tmp_path / "run__1.txt").write_text("6  6681.65\t2.18\t0.12\t\n2  6680.1\t2.2\t0.11\t\n")
    (tmp_path / "run__2.txt").write_text("1  6683.5\t2.3\t0.13\t\n")
    if has_names:
        (tmp_path / "run_.paramnames").write_text("x \t x\ny \t y\n")
    names = None if has_names else ["stays", "minus_log", "x", "y"]
    found = first_event(tmp_path, names=names)
    assert_close(found, (np.array([2.18, 2.2, 2.3]), np.array([6.0, 2, 1])))


def test_multinests_file_whose_root_is_a_folder(tmp_path):
    (folder := tmp_path / "planet").mkdir()
    weights = np.arange(1, 31) / 465
    np.savetxt(folder / ".txt", np.transpose([weights, X[:30], X[:30]]))
    options = {"names": ["w", "chi2", "x"], "log_weights": lambda table: np.log(table["w"])}
    assert_close(first_event(folder / ".txt", **options), (X[:30], weights))
    assert read_events(folder / ".txt", log_ref_prior=0.0, **options).names == ("planet",)


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_a_no_break_space_within_a_name(tmp_path, separator):
    text = "star|dry\xa0mass\nHD\xa0209458|1.5\nHD\xa01|2.5\n".replace("|", separator)
    (tmp_path / "a.txt").write_text(text, "utf-8")
    table = read_table(tmp_path / "a.txt")
    assert table["dry_mass"].tolist() == [1.5, 2.5]
    assert table["star"].tolist() == ["HD 209458", "HD 1"]


def test_a_wide_fits_table_is_read_once(tmp_path, monkeypatch):
    Table({f"c{i}": X + i for i in range(217)}).write(tmp_path / "wide.fits")
    reads, read = [], Table.read
    monkeypatch.setattr(Table, "read", lambda *x, **y: reads.append(x) or read(*x, **y))
    assert_close(read_table(tmp_path / "wide.fits")["c216"], X + 216)
    assert len(reads) == 1


def test_an_array_of_three_axes_is_not_flattened(tmp_path):
    np.save(tmp_path / "all.npy", np.zeros((17, 10_000, 2)))
    with pytest.raises(ValueError, match=r"shape \(17, 10000, 2\).*Events\.from_padded"):
        read_events(tmp_path / "all.npy", log_ref_prior=0.0)
