import h5py
import numpy as np
import pytest
from astropy import units
from astropy.cosmology import FlatLambdaCDM, z_at_value
from oracle import assert_close

import likelihood_engine as le
from likelihood_engine import gw
from likelihood_engine._data.events import source_of

COSMOLOGY = FlatLambdaCDM(H0=67.9, Om0=0.3065)
CUTS = {"ifar_threshold": 1, "snr_threshold": 10}


def first_table(source):
    return source._source.read(0, 0, source._source.counts[0])


def compound(**columns):
    return np.rec.fromarrays([np.array(x) for x in columns.values()], names=list(columns))


@pytest.mark.parametrize("distance_prior", ["euclidean", "comoving"])
def test_samples_and_reference_prior(tmp_path, distance_prior):
    z = np.array([0.1, 0.9])
    distance = COSMOLOGY.luminosity_distance(z).value
    spins = {
        "a_1": [0.1, 0.2],
        "tilt_1": [0.0, 1.0],
        "spin_2x": [0.3, 0],
        "spin_2y": [0, 0],
        "spin_2z": [0.4, -0.1],
    }
    with h5py.File(tmp_path / "GW1.h5", "w") as file:
        file["C01:Mixed/posterior_samples"] = compound(
            mass_1=30 * (1 + z),
            mass_2=15 * (1 + z),
            luminosity_distance=distance,
            log_prior=[9.0, 9],
            **spins,
        )
    columns, log_prior, _ = first_table(
        gw.read_events(tmp_path / "GW1.h5", distance_prior={"GW1": distance_prior})
    )
    expected = {
        "mass_1_source": 30,
        "mass_ratio": 0.5,
        "redshift": z,
        "cos_tilt_1": np.cos([0, 1]),
        "a_2": np.array([0.5, 0.1]),
    }
    assert_close({name: columns[name] for name in expected}, expected, 1e-8)
    growth = (
        COSMOLOGY.luminosity_distance(z + 1e-5) - COSMOLOGY.luminosity_distance(z - 1e-5)
    ).value / 2e-5
    in_z = (
        distance**2 * growth
        if distance_prior == "euclidean"
        else 4 * np.pi * COSMOLOGY.differential_comoving_volume(z).value / (1 + z)
    )
    assert_close(log_prior, np.log(in_z / 1e9 * (1 + z) ** 2 * 30 / 4), 1e-8)


def test_what_a_file_does_not_say_is_asked_for(tmp_path):
    path = tmp_path / "rift.dat"
    path.write_text("# m1  m2  distance\n30 20 400\n31 21 500\n")
    with pytest.raises(
        ValueError, match=r"rift\.dat does not say which frame 'm1'.*detector.*source"
    ):
        gw.read_events(path, distance_prior="euclidean")
    with pytest.raises(ValueError, match="spins=False"):
        gw.read_events(path, distance_prior="euclidean", mass_frame="source")
    with pytest.raises(ValueError, match="'euclidean', 'comoving'"):
        gw.read_events(path, distance_prior="cosmo")
    events = gw.read_events(path, distance_prior="comoving", mass_frame="source", spins=False)
    assert first_table(events).columns["mass_1_source"].tolist() == [30, 31]


def test_a_real_gwtc1_file(real_data):
    path = real_data / "formats" / "GW170608_GWTC-1.hdf5"
    events = gw.read_events(path, distance_prior="euclidean", label="Overall_posterior")
    raw = le.io.read_table(path, label="Overall_posterior")
    z = z_at_value(
        COSMOLOGY.luminosity_distance, raw["luminosity_distance_Mpc"][0] * units.Mpc
    ).value
    assert events.counts.tolist() == [6448]
    assert_close(
        first_table(events).columns["mass_1_source"][0],
        raw["m1_detector_frame_Msun"][0] / (1 + z),
        1e-7,
    )


def test_real_o3_injections_have_the_jacobians_of_the_prepared_set(real_data):
    path = real_data / "formats" / "lvk_o3_injections_filtered.hdf5"
    with pytest.raises(ValueError, match="lacks the attribute 'total_generated'"):
        gw.read_injections(path, **CUTS)
    columns, log_prior, _ = first_table(gw.read_injections(path, **CUTS, total=1e8, time=1.0))
    prepared = le.io.read_table(real_data / "gwtc3" / "injections.h5")
    row_of = {pair: row for row, pair in enumerate(zip(prepared["mass_1"], prepared["redshift"]))}
    rows = [row_of[pair] for pair in zip(columns["mass_1_source"], columns["redshift"])]
    assert_close(columns["cos_tilt_2"], prepared["cos_tilt_2"][rows])
    # The two files' mixture weights are normalised slightly differently, by one constant.
    offset = log_prior - np.log(prepared["prior"][rows])
    assert np.ptp(offset) < 1e-9
    assert abs(offset[0]) < 1e-6


@pytest.mark.parametrize("kind", ["o3", "o4 mixture", "o4 single"])
def test_one_distribution_in_every_injection_layout(tmp_path, kind):
    # Isotropic spins of uniform magnitude at a = 0.5: 0.318310 each, or 0.5 in (a, cos tilt).
    def same(value):
        return [value] * 3

    table = {"mass1_source": [10.0, 20, 30], "mass2_source": same(5.0)}
    cartesian = {f"spin{i}{axis}": same(x) for i in "12" for axis, x in zip("xyz", (0.3, 0.0, 0.4))}
    o4 = {
        "weights": same(2.0),
        "pycbc_far": [0.5, np.inf, 3],
        "semianalytic_observed_phase_maximized_snr_net": [0.0, 11, 9],
    }
    with h5py.File(tmp_path / "found.h5", "w") as file:
        if kind == "o3":
            table |= cartesian | {
                "redshift": same(0.2),
                "sampling_pdf": same(0.318310**2),
                "mixture_weight": same(2.0),
            }
            table |= {
                "ifar_cwb": [2.0, 0, 0],
                "name": [b"o3", b"o2", b"o3"],
                "optimal_snr_net": same(11.0),
            }
            file.create_group("injections").update(table)
            file["injections"].attrs.update(total_generated=100.5, analysis_time_s=365.25 * 86400)
        else:
            if kind == "o4 mixture":
                joint = "lnpdraw_mass1_source_mass2_source_redshift_" + "_".join(cartesian)
                table |= cartesian | {"redshift": same(0.2), joint: same(2 * np.log(0.318310))}
            else:
                flat = [
                    "mass1_source",
                    "mass2_source_GIVEN_mass1_source",
                    "z",
                    "spin1_magnitude",
                    "spin2_magnitude",
                ]
                table |= {f"lnpdraw_{name}": same(0.0) for name in flat} | {
                    "z": same(0.2),
                    "lnpdraw_inclination": same(5.0),
                }
                for i in "12":
                    table |= {
                        f"spin{i}_magnitude": same(0.5),
                        f"spin{i}_polar_angle": same(np.arccos(0.8)),
                    }
                    table[f"lnpdraw_spin{i}_polar_angle"] = same(np.log(0.6 / 2))
            file["events"] = compound(**table, **o4)
            file.attrs.update(total_generated=100.5, total_analysis_time=365.25 * 86400)
    found = gw.read_injections(tmp_path / "found.h5", **CUTS)
    columns, log_prior, _ = first_table(found)
    assert (len(found), found.total, found.time) == (2, 100.5, 1.0)
    assert_close([columns["a_1"], columns["cos_tilt_2"]], [0.5, 0.8])
    assert_close(np.exp(log_prior), np.array([10, 20]) * 0.5**2 / 2, 1e-5)
    assert_close(
        np.exp(first_table(gw.read_injections(tmp_path / "found.h5", **CUTS, spins=False))[1]),
        np.array([5, 10]),
        1e-5,
    )


@pytest.mark.parametrize("far", ["far_gstlal", "o4a_cwb-bbh_far", "o3_far_pycbc", "FAR_mbta"])
@pytest.mark.parametrize("time", ["total_analysis_time", "analysis_time"])
def test_a_mixture_with_polar_spins(tmp_path, far, time):
    spins = [f"spin{i}_{x}" for i in "12" for x in ("magnitude", "polar_angle", "azimuthal_angle")]
    one = {"mass1_source": 30.0, "mass2_source": 20.0, "redshift": 0.2, "weights": 1.0}
    one |= dict.fromkeys(spins, 1.0) | {
        "lnpdraw_mass1_source_mass2_source_redshift_" + "_".join(spins): -10.0
    }
    searches = {
        far: [9, 0.01, 0.01, 5],
        "semianalytic_observed_phase_maximized_snr_net": [11, 0, 0, 0],
    }
    with h5py.File(tmp_path / "found.h5", "w") as file:
        file["events"] = compound(**{name: [x] * 4 for name, x in one.items()}, **searches)
        file.attrs.update({"total_generated": 100, time: 2 * 365.25 * 86400})
    found = gw.read_injections(tmp_path / "found.h5", **CUTS)
    assert (len(found), found.time, list(found.found_by.values())) == (3, 2.0, [2, 1])
    assert f"{far} 2" in repr(found)
    assert_close(first_table(found).log_ref_prior, np.full(3, -2.577841), 1e-6)


def test_pycbcs_names_and_swapped_masses(tmp_path):
    with h5py.File(tmp_path / "GW1.hdf", "w") as file:
        masses = {"srcmass1": [30.0, 20], "srcmass2": [20.0, 30], "distance": [900.0, 900]}
        spins = {
            "spin1_a": [0.1, 0.7],
            "spin2_a": [0.7, 0.1],
            "spin1_polar": [1.0, 2],
            "spin2_polar": [2.0, 1],
        }
        file.create_group("samples").update(masses | spins)
    columns, log_prior, _ = first_table(
        gw.read_events(tmp_path / "GW1.hdf", distance_prior="comoving")
    )
    expected = {
        "mass_1_source": 30,
        "mass_ratio": 2 / 3,
        "a_1": 0.1,
        "cos_tilt_1": np.cos(1),
        "a_2": 0.7,
    }
    assert_close({name: columns[name] for name in expected}, expected)
    assert log_prior[0] == log_prior[1]


TILTED = {"a_1": [0.1, 0.2], "a_2": [0.3, 0.4], "tilt_1": [1.0, 2.0], "tilt_2": [0.5, 1.5]}
MASSES = {"mass_1": [36.0, 36], "mass_2": [24.0, 24], "redshift": [0.2, 0.2]}


def lvk_file(path, **columns):
    with h5py.File(path, "w") as file:
        file["C01/posterior_samples"] = compound(**columns)
    return path


@pytest.mark.parametrize(
    ("origin", "mass"),
    [("srcmass{}", 36), ("mass{}/(1+redshift)", 36), ("primary_mass(mass1, mass{})", 30)],
)
def test_pycbcs_note_of_what_a_column_was_made_from(tmp_path, origin, mass):
    with h5py.File(tmp_path / "GW1.hdf", "w") as file:
        file.create_group("samples").update({n.replace("_", ""): x for n, x in MASSES.items()})
        file.attrs["remapped_params"] = [(origin.format(i), f"mass{i}") for i in "12"]
    events = gw.read_events(tmp_path / "GW1.hdf", distance_prior="comoving", spins=False)
    assert events.names == ("GW1",)
    assert_close(first_table(events).columns["mass_1_source"], mass)


@pytest.mark.parametrize(
    ("masses", "first"),
    [
        ({"chirp_mass": 30.0, "mass_ratio": 0.8}, 38.576 / 1.2),
        ({"chirp_mass_source": 30.0, "mass_ratio": 0.8}, 38.576),
        ({"srcmchirp": 30.0, "q": 1.25}, 38.576),
        ({"total_mass": 54.0, "mass_ratio": 0.8}, 25),
        ({"mass_1_source": 30.0, "mass_ratio": 0.8}, 30),
    ],
)
def test_one_mass_and_the_ratio(tmp_path, masses, first):
    columns = {name: [x, x] for name, x in masses.items()} | TILTED
    path = lvk_file(tmp_path / "GW1.h5", redshift=[0.2, 0.2], **columns)
    found = first_table(gw.read_events(path, distance_prior="comoving")).columns
    assert_close([found["mass_1_source"], found["mass_ratio"]], [first, 0.8], 2e-5)
    assert found["a_1"].tolist() == TILTED["a_1"]


@pytest.mark.parametrize(
    ("columns", "spins"),
    [
        (TILTED | {"tilt_1": [0, np.pi], "tilt_2": [np.pi, 0.0]}, True),
        (TILTED | {"tilt_1": [0, np.pi], "tilt_2": [np.pi, 0.0]}, "chi_eff"),
        (TILTED | {"a_2": [0.0, 0.0]}, True),
        ({f"spin_{i}{x}": [0.1 * (x == "z")] * 2 for i in "12" for x in "xyz"}, True),
        ({"chi_eff": [0.1, 0.2], "chi_p": [0.0, 0.0]}, "chi_eff"),
        ({"chi_eff": [0.1, 0.2], "spin_1z": [0.1, 0.2]}, "chi_eff"),
    ],
)
def test_aligned_spins_never_get_the_isotropic_prior(tmp_path, columns, spins):
    path = lvk_file(tmp_path / "GW1.h5", **MASSES, **columns)
    with pytest.raises(ValueError, match=r"GW1\.h5.*aligned spins.*spins=False"):
        gw.read_events(path, distance_prior="comoving", spins=spins)
    assert len(gw.read_events(path, distance_prior="comoving", spins=False)) == 1


@pytest.mark.parametrize(
    ("far", "p_astro", "outcome"),
    [
        ("nan", "0.995", "far of event 'GW2' is 'nan'"),
        ("-1", "0.995", "far of event 'GW2' is '-1'"),
        ("0.1", "NaN", "p_astro of event 'GW2'"),
        ("<2", "0.995", "far of event 'GW2' is <2, which may or may not"),
        ("<1", ">0.99", ("GW1", "GW2")),
        (">1", "0.995", ("GW1",)),
    ],
)
def test_an_event_is_never_dropped_for_what_its_row_does_not_say(tmp_path, far, p_astro, outcome):
    files = [lvk_file(tmp_path / f"GW{i}.h5", **MASSES, **TILTED) for i in "12"]
    (tmp_path / "t.csv").write_text(f"name,far,p_astro\nGW1,0.1,1\nGW2,{far},{p_astro}\n")
    options = {"distance_prior": "comoving", "ifar_threshold": 1, "p_astro_threshold": 0.99}
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            gw.read_catalogue(tmp_path / "t.csv", files, **options)
    else:
        assert gw.read_catalogue(tmp_path / "t.csv", files, **options).names == outcome


@pytest.mark.parametrize("axes", ["", "z", "xyz"])
def test_injections_with_aligned_spins_found_by_their_loudness(tmp_path, axes):
    """Their spins are uniform along the orbit's axis, and the sign of one decides detection."""
    random, count = np.random.default_rng(0), 40_000
    along = random.uniform(-1, 1, (2, count))
    table = {"mass1_source": 30.0, "mass2_source": 20.0, "redshift": 0.2}
    table |= {"sampling_pdf": 0.25 if axes else 1.0, "optimal_snr_net": 10 + along[0]}
    table |= {f"spin{i + 1}{x}": along[i] * (x == "z") for i in (0, 1) for x in axes}
    with h5py.File(tmp_path / "found.h5", "w") as file:
        file.create_group("injections").update({n: np.resize(x, count) for n, x in table.items()})
        file.attrs.update(total_generated=[count], analysis_time_s=[365.25 * 86400])
    found = gw.read_injections(tmp_path / "found.h5", **CUTS, spins=False)
    assert np.sum(30 / np.exp(first_table(found).log_ref_prior)) / count == pytest.approx(0.5, 0.04)
    with pytest.raises(ValueError, match=r"aligned spins or none.*spins=False"):
        gw.read_injections(tmp_path / "found.h5", **CUTS)
    events = gw.read_events(
        lvk_file(tmp_path / "GW1.h5", **MASSES, **TILTED), distance_prior="comoving"
    )
    with pytest.raises(
        ValueError, match="read with spins=True, and the injections with spins=False"
    ):
        le.Likelihood(lambda a, s: a * s["redshift"], events, 1.0, selection=found)


def test_spins_named_by_their_components_alone(tmp_path):
    columns = {"mass_1_source": [30.0], "mass_2_source": [20.0], "redshift": [0.2]}
    columns |= {"s1x": [0.3], "s1y": [0.0], "s1z": [0.4], "s2x": [0.0], "s2y": [0.1], "s2z": [0.0]}
    events = gw.read_events(lvk_file(tmp_path / "a.h5", **columns), distance_prior="comoving")
    table = source_of(events).read(0, 0, 1).columns
    assert_close(
        np.ravel([table[x] for x in ("a_1", "cos_tilt_1", "a_2")]), np.array([0.5, 0.8, 0.1])
    )
