import gzip
import json
import pickle
import zipfile

import astropy.table
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from likelihood_engine._cli.config import read_config
from likelihood_engine.io import read_events, read_table
from likelihood_engine.io._formats import open_tables

CLEAN = {"mass_1": [1.5, -20.0], "z": [0.25, 0.003]}


def as_lists(table):
    return {name: values.tolist() for name, values in table.items()}


@pytest.mark.parametrize(
    "content",
    [
        b"mass_1,z\n1.5,0.25\n-20,3e-3",
        b"\xef\xbb\xbfmass_1,z\r\n1.5,0.25\r\n-20,3e-3\r\n",
        "mass_1\tz\r\n1.5\t0.25\r\n-20\t3e-3\r\n".encode("utf-16"),
        b"mass_1;z\r1,5;0,25\r-20;0,003\r;\r",
        b"# posterior samples\n# mass_1  z\n1.5 0.25\n\n  -20   3e-3\n# end\n",
        b"The posterior samples\n# mass_1 z\n1.5 0.25\n-20 3e-3\n",
        b"mass_1 z\n# in solar masses\n1.5 0.25\n-20 3e-3\n",
        b"Run 5, caf\xe9 2026\n\n Mass 1 , Z,\n1.5, 0.25,\n,,\n-20, 3e-3,\n",
        b"Catalogue,\nRun,5\nmass_1,z\n1.5,0.25\n-20,3e-3\n",
        b'sep=;\n"MASS_1";"z"\n"1,5";"0,25"\n"-20";"0,003"\n',
        b"mass_1\tz\t\n1.5\t0.25\t\n-20\t3e-3\t\n",
        b"# mass_1, z\n1.5 0.25\n-20 3e-3\n",
        b'{"mass_1": ["1.5", "-20"], "z": [" 0.25", 3e-3]}',
        *(
            pd.DataFrame(CLEAN).to_json(orient=x).encode()
            for x in ("columns", "records", "split", "index")
        ),
        gzip.compress(b"mass_1,z\n1.5,0.25\n-20,3e-3", mtime=0),
        json.dumps({"posterior": {"__dataframe__": True, "content": CLEAN}}).encode(),
    ],
)
def test_text_as_people_save_it(tmp_path, content):
    (tmp_path / "samples.h5").write_bytes(content)
    assert as_lists(read_table(tmp_path / "samples.h5")) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
            "Git LFS pointer",
        ),
        (b"name,x\na,1\nb,2\nTotal,3\n", "line 4, is a row of totals"),
        (b"# mass radius\n# Msun km\n1.4 12\n", "looks like units"),
        (b'a,b\n1,2\n3,"4\n5,6"\n', "quotation mark"),
        (b"a,b\n", "no line of column names"),
        (b"1,2\n3,4\n", "no line of column names"),
        (b"a,b\nNA,NA\n3,4\n", "no line of column names"),
        (b"a,b\n1,\n3,4\n", "line 2: column 'b' is empty"),
        (b"a,b\n1,2\n3,x\n", "line 3: column 'b' holds 'x'"),
        (b"a,b\nx,y\n1,2,3\n", "line 3, has 3 cells"),
        (b"a b\n1 2\n3\n", "line 3, has 1 cells"),
        (b"a b\n# solar masses\n1 2\n", "names 'a', 'b' or 'solar', 'masses'"),
        (b"a,b\n1,2\n#N/A,3\n", "line 3: column 'a' holds '#N/A'"),
        (b'{"a": [1, null]}', "entry 1 is None"),
        (b"a,a\n1,2\n", "Name each, once"),
        (b"a\tb\n1,234\t2\n", "decimals or thousands"),
        (b'{"a": [1], "a": [2]}', "key is repeated"),
        (b'{"a": [1, 2], "b": [1]}', "different lengths"),
        (b'{"a": [[1, 2], [1]]}', "'a' cannot be read"),
        (b'{"a": [1, 2', "cannot be read"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "cannot be read"),
        (pickle.dumps(CLEAN), "never opened"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.csv.*{message}"):
        read_table(tmp_path / "bad.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["café", "größe", "µ", "år"])
@pytest.mark.parametrize("rows", [1, 3000])
def test_names_in_each_encoding(tmp_path, encoding, name, rows):
    (tmp_path / "t.csv").write_bytes((f"x,{name}\n" + "1.5e-3,-2.25\n" * rows).encode(encoding))
    assert read_table(tmp_path / "t.csv")[name].tolist() == [-2.25] * rows


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_a_file_without_names(tmp_path, delimiter):
    np.savetxt(tmp_path / "t.txt", np.transpose(list(CLEAN.values())), delimiter=delimiter)
    assert as_lists(read_table(tmp_path / "t.txt")) == dict(
        zip(["column_0", "column_1"], CLEAN.values())
    )
    assert as_lists(read_table(tmp_path / "t.txt", names=list(CLEAN))) == CLEAN
    with pytest.raises(ValueError, match="has 2 columns, but names has 'a'"):
        read_table(tmp_path / "t.txt", names=["a"])


def test_only_the_columns_asked_for_matter(tmp_path):
    (tmp_path / "t").write_text("M,m,Note,z\n1,2,,3\n4,5,odd,6\n")
    assert as_lists(read_table(tmp_path / "t", columns=["M", "Z"])) == {"M": [1, 4], "Z": [3, 6]}
    with pytest.raises(ValueError, match=r"no column 'notes'. Did you mean 'note'"):
        read_table(tmp_path / "t", columns=["notes"])


def test_binary_formats(tmp_path):
    records = np.rec.fromarrays(list(CLEAN.values()), dtype=[(name, ">f8") for name in CLEAN])
    np.save(tmp_path / "a.npy", records)
    np.savez(tmp_path / "b.npz", **CLEAN)
    dataset = xr.Dataset({name: ("sample", values) for name, values in CLEAN.items()})
    dataset.to_netcdf(tmp_path / "c.nc", engine="scipy")
    dataset.to_netcdf(tmp_path / "d.nc", engine="h5netcdf")
    with h5py.File(tmp_path / "e.h5", "w") as file:
        file["posterior_samples/only/parameter_names"] = [name.encode() for name in CLEAN]
        file["posterior_samples/only/samples"] = np.transpose(list(CLEAN.values()))
    chains = xr.Dataset(
        {n: (("chain", "draw"), [x]) for n, x in CLEAN.items()}, {"chain": [0], "draw": [0, 1]}
    )
    chains.to_netcdf(tmp_path / "f.nc", group="posterior", engine="h5netcdf")
    pd.DataFrame(CLEAN, index=[7, 3]).to_parquet(tmp_path / "g.parquet")
    astropy.table.Table(CLEAN).write(tmp_path / "h.fits")
    with h5py.File(tmp_path / "i.h5", "w") as file:
        file.update(CLEAN | {"total": [100.0]})
    assert open_tables(tmp_path / "i.h5")[""].scalars["total"] == 100
    assert [as_lists(read_table(path)) for path in tmp_path.iterdir()] == [CLEAN] * 9


def test_pickled_arrays_and_huge_files_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", a=np.array([{}], object))
    with pytest.raises(ValueError, match=r"objects\.npz cannot be read"):
        read_table(tmp_path / "objects.npz")
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(3 * 10**9)
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**11,), "f8", chunks=(1000,))
    for name in ("huge.csv", "huge.h5"):
        with pytest.raises(ValueError, match="larger than the limit"):
            read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "label", "column", "rows"),
    [
        ("bilby_result.json", None, "mass_1", 2013),
        ("bilby_result.hdf5", None, "mass_1", 2013),
        ("pesummary_chains.h5", None, "logf", 138_528),
        (
            "GW170817_GWTC-1.hdf5",
            ["Overall_posterior", "IMRPhenomPv2NRT_lowSpin_posterior"],
            "spin1",
            8078,
        ),
        ("posterior_samples_GW150914.txt", None, "srcmass1", 4000),
    ],
)
def test_real_files(real_data, name, label, column, rows):
    assert read_table(real_data / "formats" / name, label=label)[column].shape == (rows,)


def test_several_waveforms_are_never_chosen_between(real_data):
    with pytest.raises(
        ValueError,
        match=r"GW170608.*Pv2_posterior', 'Overall_posterior', 'SEOBNRv3_posterior'\. Give",
    ):
        read_table(real_data / "formats" / "GW170608_GWTC-1.hdf5")


@pytest.mark.parametrize("rest", ["", "B,0.5,0.7\n", "B,<1e-5,>0.99\nC,0.5,0.7\n"])
def test_a_first_row_of_bounds_is_not_the_header(tmp_path, rest):
    path = tmp_path / "events.csv"
    path.write_text("name,far,p_astro\nA,<1e-5,>0.99\n" + rest)
    names = read_table(path, columns=["name"])["name"]
    assert list(names) == list("ABC"[: 1 + rest.count("\n")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["\u03b2 Pic b", "\u03c5 And d", "\u661f", "Mu\u00f1oz"])
def test_text_beyond_ascii_is_not_taken_for_another_encoding(tmp_path, encoding, name):
    (tmp_path / "t.csv").write_bytes(f"name,mass\n{name},11.7\n".encode(encoding))
    assert as_lists(read_table(tmp_path / "t.csv")) == {"name": [name], "mass": [11.7]}
    (tmp_path / "c.toml").write_bytes(f'rows.file = "{name}"'.encode(encoding))
    assert read_config(tmp_path / "c.toml").rows.file == name


@pytest.mark.parametrize(
    "text", ["id,x\n4295806720123456789,1.0\n0,2\n", '{"id": ["4295806720123456789", "0"]}']
)
def test_whole_numbers_stay_whole(tmp_path, text):
    (tmp_path / "t").write_text(text)
    column = read_table(tmp_path / "t")["id"]
    assert (column.dtype, column.tolist()) == (np.int64, [4295806720123456789, 0])


@pytest.mark.parametrize("of_rows", [" ", ",", "\t", ";"])
@pytest.mark.parametrize("of_names", [None, " ", ",", "\t", "; "])
def test_a_column_of_text_under_any_header_or_none(tmp_path, of_rows, of_names):
    names, rows = ["name", "m", "q"], [["GW1", "30.5", "0.8"], ["GW2", "12.0", "0.6"]]
    header = [of_names.join(names)] if of_names else []
    (tmp_path / "t").write_text("\n".join([*header, *map(of_rows.join, rows)]))
    expected = {"name": ["GW1", "GW2"], "m": [30.5, 12], "q": [0.8, 0.6]}
    assert as_lists(read_table(tmp_path / "t", names=names)) == expected
    if of_names:
        assert as_lists(read_table(tmp_path / "t")) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.123-101 0.5D+01\n-0.1+101 1.5d0\n", [[1.23e-102, -1e100], [5, 1.5]]),
        ("x\n1,5\n2,25\n", [[1.5, 2.25]]),
        ("x y\n1,5 0,25\n2 3,5\n", [[1.5, 2], [0.25, 3.5]]),
        ("name,x\nHD 209458 b,7\nK2 18 b,8\n", [["HD 209458 b", "K2 18 b"], [7, 8]]),
        (
            "day,id,x\n2020-101,1_0,1\n2020-102,1d2,2",
            [["2020-101", "2020-102"], ["1_0", "1d2"], [1, 2]],
        ),
    ],
)
def test_other_spellings_of_numbers(tmp_path, text, expected):
    (tmp_path / "t").write_text(text)
    assert list(as_lists(read_table(tmp_path / "t")).values()) == expected


def test_every_float_comes_back_to_the_last_bit(tmp_path):
    values = np.random.default_rng(0).normal(size=(500, 2)) * 10.0 ** np.arange(-250, 250)[:, None]
    np.savetxt(tmp_path / "t", values, header="a b")
    assert read_table(tmp_path / "t")["b"].tolist() == values[:, 1].tolist()


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_netcdf_is_unpacked_and_read_by_the_names_of_its_axes(tmp_path, engine):
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 20.0, "_FillValue": -999}
    table = xr.Dataset({"x": ("row", [10.5, 20.25, 30]), "gap": ("row", [1.0, np.nan, 2])})
    table.to_netcdf(tmp_path / "a.nc", engine=engine, encoding=dict.fromkeys(table, packed))
    np.testing.assert_allclose(read_table(tmp_path / "a.nc", columns="x")["x"], [10.5, 20.25, 30])
    with pytest.raises(ValueError, match=r"a\.nc.*gap.* (missing value in row|nan at sample) 1"):
        read_events(tmp_path / "a.nc", log_ref_prior=0.0)._source.read(0, 0, 3)
    for draws, coords in [(2, {"chain": [0, 1], "draw": [0, 1]}), (3, {})]:
        u = xr.DataArray(np.arange(2.0 * draws).reshape(2, -1), coords, ("chain", "draw"))
        xr.Dataset({"u": u, "v": u.T}).to_netcdf(tmp_path / "b.nc", engine=engine)
        assert as_lists(read_table(tmp_path / "b.nc")) == {x: [*range(2 * draws)] for x in "uv"}
    square = xr.DataArray([[1.5, 0.25], [-20, 0.003]], {"param": list(CLEAN)}, ("sample", "param"))
    square.to_dataset(name="event").to_netcdf(tmp_path / "c.nc", engine=engine)
    assert as_lists(read_table(tmp_path / "c.nc")) == CLEAN


def test_feather_and_orbitize_are_read(tmp_path):
    pd.DataFrame(CLEAN).to_feather(tmp_path / "a")
    with h5py.File(tmp_path / "b", "w") as file:
        file.update(
            {"post": np.transpose(list(CLEAN.values())), "lnlike": [0.0, 1], "data": [1, 2, 3]}
        )
        file.attrs["parameter_labels"] = list(CLEAN)
    assert [as_lists(read_table(tmp_path / name)) for name in "ab"] == [CLEAN] * 2


def test_what_only_another_program_reads_is_refused_with_its_conversion(tmp_path):
    with h5py.File(tmp_path / "a", "w") as file:
        file["df/block0_values"], file["df/axis0"] = np.ones((2, 2)), [b"x", b"y"]
        file["df"].attrs["pandas_type"] = "frame"
    with h5py.File(tmp_path / "b", "w") as file:
        file["samples/mass1"], file["sampler_info/is_burned_in"] = np.ones((4, 9)), [1, 1]
        file.attrs["filetype"] = "emcee_file"
    with zipfile.ZipFile(tmp_path / "c", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    (tmp_path / "d").write_bytes(b"x,y\n1,\x002\n")
    for name, message in zip(
        "abcd", ["read_hdf", "pycbc_inference_extract_samples", "spreadsheet", "zero at byte 6"]
    ):
        with pytest.raises(ValueError, match=message):
            read_table(tmp_path / name)
