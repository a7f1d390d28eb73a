"""The LVK's O3 and O4 injection files."""

import numpy as np

from .._arguments import positive
from .._data import Injections
from .._data.tables import Columns
from ..io._formats import Path, choose, open_tables
from ..io._table import Table
from ._coordinates import Coordinates, heavier_first, magnitude_and_cos_tilt
from ._cosmology import OF_THE_LVK, Cosmology

YEAR = 365.25 * 86400
_JOINT = "lnpdraw_mass1_source_mass2_source_redshift_"
_CARTESIAN = _JOINT + "_".join(f"spin{i}{axis}" for i in "12" for axis in "xyz")
_ALIGNED = _JOINT + "spin1z_spin2z"
POLAR = _JOINT + "_".join(
    f"spin{i}_{x}" for i in "12" for x in ("magnitude", "polar_angle", "azimuthal_angle")
)
_TIMES = ("analysis_time_s", "total_analysis_time", "analysis_time")
_LEAST_SECONDS = 1000
_SEMIANALYTIC = "semianalytic_observed_phase_maximized_snr_net"
_SIGNAL_TO_NOISE = (
    *("observed_phase_maximized_snr_net", "observed_snr_net", "observed_snr"),
    *("optimal_snr_net", "snr_net", "network_snr", "optimal_snr", "snr"),
)
"""In a file without searches. What was observed comes first, since it has the noise in it."""


def read_injections(
    path: Path,
    *,
    ifar_threshold: float,
    snr_threshold: float,
    spins: bool | str = True,
    total: float | None = None,
    time: float | None = None,
    frame: str = "source",
    cosmology: Cosmology | str = OF_THE_LVK,
    a_max: float = 1.0,
) -> Injections:
    """The found injections of an O3 or O4 file, in the columns of the standard models.

    Its ``found_by`` counts those of each search. ``spins``, ``frame``, ``cosmology`` and ``a_max``
    must be as they were for ``read_events``.

    Args:
        ifar_threshold: In years. An injection is found if any search ranks it above this. Use
            the threshold that chose the events; the standard analyses have 1.
        snr_threshold: The same for O1 and O2, and for any file without search results. The
            standard is 10.
        total: The number generated, in place of the file's.
        time: The observing time in years, in place of the file's.
    """
    coordinates = Coordinates(spins, a_max, frame, cosmology)
    table = choose(open_tables(path), ["injections", "events"], path)
    thresholds = (
        positive(ifar_threshold, "ifar_threshold"),
        positive(snr_threshold, "snr_threshold"),
    )
    searches = _searches(table, *thresholds)
    found = np.any(list(searches.values()), axis=0)
    with np.errstate(all="ignore"):  # Validation names any injection that is not finite.
        samples, log_density = _drawn(table, found, coordinates)
        # The population has no spin beyond a_max.
        if "a_1" not in samples:
            possible = ~(log_density == np.inf)
        else:
            largest = np.maximum(samples["a_1"], samples["a_2"])
            possible = (largest <= a_max) | (spins is True or a_max == 1)
        samples, log_density = {n: x[possible] for n, x in samples.items()}, log_density[possible]
        samples, log_density = coordinates.convert(samples, log_density)
    total = _scalar(table, "total", "total_generated") if total is None else total
    try:
        time = _years(table) if time is None else time
        injections = Injections(samples, log_ref_prior=log_density, total=total, time=time)
    except ValueError as error:
        raise ValueError(f"{table.place}: {str(error).removeprefix(table.place + ' ')}") from error
    injections.found_by = {name: int(np.sum(own)) for name, own in searches.items()}
    return coordinates.described(injections, {"ifar_threshold": thresholds[0]})


def _drawn(table: Table, found: np.ndarray, coordinates: Coordinates) -> tuple[Columns, np.ndarray]:
    """The standard columns, and the log density in them that the injections were drawn from."""

    def column(*names: str) -> np.ndarray:
        return _column(table, *names)[found].astype(float)

    joint = table.find("sampling_pdf", _CARTESIAN, POLAR, _ALIGNED, _JOINT[:-1])
    if joint == "sampling_pdf":
        weight = column("mixture_weight") if table.find("mixture_weight") else 1.0
        log_density = np.log(column("sampling_pdf") / weight)
    else:
        factors = ["mass1_source", "mass2_source_GIVEN_mass1_source", "z"]
        factors += [f"spin{i}_{part}" for i in "12" for part in ("magnitude", "polar_angle")]
        terms = [joint] if joint else [f"lnpdraw_{factor}" for factor in factors]
        log_density = sum(map(column, terms)) - np.log(column("weights"))
    spins: Columns = {}
    in_plane = (f"spin{i}{axis}" for i in "12" for axis in "xy")
    if joint in (None, POLAR):
        for i in "12":
            spins[f"a_{i}"], tilt = column(f"spin{i}_magnitude"), column(f"spin{i}_polar_angle")
            spins[f"cos_tilt_{i}"] = np.cos(tilt)
            # The joint column has the azimuth's density too, which is uniform.
            log_density += np.log((2 * np.pi if joint else 1) / np.sin(tilt))
    elif joint in ("sampling_pdf", _CARTESIAN) and any(
        table.find(x) and column(x).any() for x in in_plane
    ):
        for i in "12":
            a, cos_tilt = magnitude_and_cos_tilt(*(column(f"spin{i}{axis}") for axis in "xyz"))
            spins |= {f"a_{i}": a, f"cos_tilt_{i}": cos_tilt}
            log_density += np.log(2 * np.pi * a**2)
    elif coordinates.spins:
        raise ValueError(
            f"{table.place} has injections with aligned spins or none, which cannot measure the "
            "selection of tilted spins. Give spins=False, for the events too."
        )
    else:
        names = [f"spin{i}z" for i in "12" if joint != _JOINT[:-1] and table.find(f"spin{i}z")]
        for along in filter(np.any, map(column, names)):
            # The population is that of the reference prior: the aligned part of isotropic spins.
            share = np.minimum(abs(along) / coordinates.a_max, 1)
            log_density -= np.log(abs(np.log(share)) / (2 * coordinates.a_max))
    masses = [column(f"mass{i}_source") for i in "12"]
    if (masses[1] > masses[0]).any():
        raise ValueError(
            f"{table.place} has injections whose second mass is the greater, so its density may "
            "count a binary twice. Give one in which mass1_source is the greater."
        )
    samples = heavier_first(masses, spins) | {"redshift": column("redshift", "z")}
    if table.find("luminosity_distance") and table.find("dluminosity_distance_dredshift"):
        samples["luminosity_distance"] = column("luminosity_distance")
        samples["distance_derivative"] = column("dluminosity_distance_dredshift")
    return samples, log_density + np.log(masses[0])


def _column(table: Table, *names: str) -> np.ndarray:
    own = table.require(*names)
    return table.read([own])[own]


def _searches(table: Table, ifar: float, snr: float) -> dict[str, np.ndarray]:
    """Which injections each column finds. A false-alarm rate is per year."""
    tests, words = {}, {name: name.lower().split("_") for name in table.columns}
    for name, own in words.items():
        if "ifar" in own:
            tests[name] = _column(table, name) > ifar
        elif "far" in own and ["ifar" if x == "far" else x for x in own] not in words.values():
            tests[name] = _column(table, name) < 1 / ifar
    if table.find("name") and table.find("optimal_snr_net"):
        early = np.isin(_column(table, "name"), ["o1", "o2"])
        tests["optimal_snr_net"] = early & (_column(table, "optimal_snr_net") > snr)
    if table.find(_SEMIANALYTIC):
        tests[_SEMIANALYTIC] = _column(table, _SEMIANALYTIC) > snr
    if tests.keys() <= {"optimal_snr_net"} and (alone := table.find(*_SIGNAL_TO_NOISE)):
        tests = {alone: _column(table, alone) > snr}
    if not tests:
        raise ValueError(
            f"{table.place} does not say which injections were found. It needs columns with far or "
            "ifar in their names, or a signal-to-noise ratio such as 'optimal_snr_net'."
        )
    if not np.any(list(tests.values())):
        raise ValueError(f"{table.place} has no injection above the thresholds. Lower them.")
    return tests


def _years(table: Table) -> float:
    if (seconds := _scalar(table, "time", *_TIMES)) < _LEAST_SECONDS:
        raise ValueError(
            f"its observing time is {seconds:g}, too short to be in seconds. Give time, in years."
        )
    return seconds / YEAR


def _scalar(table: Table, argument: str, *names: str) -> float:
    for name in names:
        if name in table.scalars:
            return float(np.squeeze(table.scalars[name]))
    raise ValueError(
        f"{table.place} lacks the attribute {names[0]!r}. Give its value as {argument}."
    )
