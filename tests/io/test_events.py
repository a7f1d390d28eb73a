import h5py
import numpy as np
import pytest

import likelihood_engine as le
from likelihood_engine.io import read_events

EVENTS = {"a": [1.0, 2.0, 3.0], "b": [4.0]}


def contents(events, column="x"):
    tables = (events._source.read(i, 0, count).columns for i, count in enumerate(events.counts))
    return {name: table[column].tolist() for name, table in zip(events.names, tables)}


def test_every_arrangement_of_a_catalogue(tmp_path):
    (tmp_path / "each").mkdir()
    with h5py.File(tmp_path / "groups.h5", "w") as file:
        for name, x in EVENTS.items():
            file[f"{name}/x"] = x
            np.savetxt(tmp_path / "each" / f"{name}.dat", x, header="x")
    (tmp_path / "long.csv").write_text("Event,x\na,1\nb,4\na,2\na,3\n")
    files = sorted((tmp_path / "each").iterdir())
    for source in [
        tmp_path / "each",
        f"{tmp_path}/*/*.dat",
        files,
        dict(zip("ab", files)),
        tmp_path / "groups.h5",
    ]:
        assert contents(read_events(source, log_ref_prior=0.0)) == EVENTS
    assert (
        contents(read_events(tmp_path / "long.csv", log_ref_prior=0.0, event_column="event"))
        == EVENTS
    )


def test_a_long_binary_table_is_read_in_ranges(tmp_path):
    x = np.arange(50_000.0)
    with h5py.File(tmp_path / "long.h5", "w") as file:
        file.update({"x": x, "event": x.astype(int) // 7000})
    events = read_events(tmp_path / "long.h5", log_ref_prior=0.0, event_column="event")
    assert np.concatenate(list(contents(events).values())).tolist() == x.tolist()


def test_subsamples_are_seeded(tmp_path):
    np.savetxt(tmp_path / "a.dat", np.arange(100.0), header="x")
    a, b, c = (
        contents(read_events(tmp_path, log_ref_prior=0.0, subsample=9, seed=s))["a"]
        for s in (1, 1, 2)
    )
    assert a == b != c
    assert len(set(a)) == 9
    with pytest.raises(ValueError, match="seed is None"):
        read_events(tmp_path, log_ref_prior=0.0, subsample=9)


def test_faults_name_the_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="No file matches"):
        read_events(tmp_path / "*.csv", log_ref_prior=0.0)
    (tmp_path / "GW1.csv").write_text("x\n1\nnan\n")
    with pytest.raises(ValueError, match=r"'GW1' of .*GW1\.csv: column 'x' is nan at sample 1"):
        le.Likelihood(lambda a, s: a * s["x"], read_events(tmp_path, log_ref_prior=0.0), 1.0)


def test_waveforms_are_not_taken_for_events(tmp_path):
    with h5py.File(tmp_path / "GW1.h5", "w") as file:
        for label in ("C01:A", "C01:B"):
            file[f"{label}/posterior_samples"] = np.rec.fromarrays([[1.0]], names="x")
    with pytest.raises(ValueError, match="several tables: 'C01:A', 'C01:B'"):
        read_events(tmp_path / "GW1.h5", log_ref_prior=0.0)


def test_the_real_catalogue(real_data):
    events = read_events(real_data / "gwtc3" / "events.h5", log_ref_prior=0.0, columns=["mass_1"])
    assert events.counts.tolist() == [1000] * 69
    assert 33 < np.median(contents(events, "mass_1")["GW150914"]) < 38


def test_a_column_that_is_whole_in_only_one_file(tmp_path):
    (tmp_path / "a.csv").write_text("x,g\n1,0\n2,1\n")
    (tmp_path / "b.csv").write_text("x,g\n2.5,1\n")
    events = read_events(tmp_path, log_ref_prior=0.0)
    built = le.Likelihood(lambda a, s: a[s["g"]] * s["x"], events, np.ones(2))
    assert built(np.array([2.0, 1.0])) == pytest.approx(4.5)
