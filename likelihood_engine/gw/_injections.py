"""The LVK's O3 and O4 injection files."""

import numpy as np

from .._arguments import positive
from .._data import Injections
from .._data.tables import Columns
from ..io._formats import Path, choose, open_tables
from ..io._table import Table
from ._samples import magnitude_and_cos_tilt

_YEAR = 365.25 * 86400
_JOINT = "lnpdraw_mass1_source_mass2_source_redshift_spin1x_spin1y_spin1z_spin2x_spin2y_spin2z"
_SEMIANALYTIC = "semianalytic_observed_phase_maximized_snr_net"


def read_injections(
    path: Path,
    *,
    ifar_threshold: float,
    snr_threshold: float,
    spins: bool = True,
    total: float | None = None,
    time: float | None = None,
) -> Injections:
    """The found injections of an O3 or O4 file, in the columns of the standard models.

    Args:
        ifar_threshold: In years. An injection is found if any search ranks it above this. Use
            the threshold that chose the events; the standard analyses have 1.
        snr_threshold: The same for O1 and O2, which have no search results. The standard is 10.
        spins: False leaves the spins out, to match ``read_events(spins=False)``.
        total: The number generated, in place of the file's.
        time: The observing time in years, in place of the file's.
    """
    table = choose(open_tables(path), ["injections", "events"], path)
    found = _found(
        table, positive(ifar_threshold, "ifar_threshold"), positive(snr_threshold, "snr_threshold")
    )

    def column(*names: str) -> np.ndarray:
        return _column(table, *names)[found].astype(float)

    mass_1 = column("mass1_source")
    samples: Columns = {"mass_1_source": mass_1, "mass_ratio": column("mass2_source") / mass_1}
    samples["redshift"] = column("redshift", "z")
    with np.errstate(all="ignore"):  # Validation names any injection that is not finite.
        cartesian = table.find("sampling_pdf", _JOINT)
        if cartesian == "sampling_pdf":
            weight = column("mixture_weight") if table.find("mixture_weight") else 1.0
            log_density = np.log(column("sampling_pdf") / weight)
        else:
            factors = ["mass1_source", "mass2_source_GIVEN_mass1_source", "z"]
            factors += [f"spin{i}_{part}" for i in "12" for part in ("magnitude", "polar_angle")]
            terms = [_JOINT] if cartesian else [f"lnpdraw_{factor}" for factor in factors]
            log_density = sum(map(column, terms)) - np.log(column("weights"))
        log_density += np.log(mass_1)
        for i in "12":
            if cartesian:
                a, cos_tilt = magnitude_and_cos_tilt(*(column(f"spin{i}{axis}") for axis in "xyz"))
                log_density += np.log(2 * np.pi * a**2)
            else:
                a, tilt = column(f"spin{i}_magnitude"), column(f"spin{i}_polar_angle")
                cos_tilt, log_density = np.cos(tilt), log_density - np.log(np.sin(tilt))
            if spins:
                samples |= {f"a_{i}": a, f"cos_tilt_{i}": cos_tilt}
            else:  # The population of each spin is then the events' reference prior, 1/2.
                log_density += np.log(2)
    total = _scalar(table, "total", "total_generated") if total is None else total
    if time is None:
        time = _scalar(table, "time", "analysis_time_s", "total_analysis_time") / _YEAR
    try:
        return Injections(samples, log_ref_prior=log_density, total=total, time=time)
    except ValueError as error:
        raise ValueError(f"{table.place}: {error}") from error


def _column(table: Table, *names: str) -> np.ndarray:
    own = table.require(*names)
    return table.read([own])[own]


def _found(table: Table, ifar: float, snr: float) -> np.ndarray:
    tests = [_column(table, name) > ifar for name in table.columns if name.startswith("ifar_")]
    tests += [_column(table, name) < 1 / ifar for name in table.columns if name.endswith("_far")]
    if table.find("name") and table.find("optimal_snr_net"):
        early = np.isin(_column(table, "name"), ["o1", "o2"])
        tests.append(early & (_column(table, "optimal_snr_net") > snr))
    if table.find(_SEMIANALYTIC):
        tests.append(_column(table, _SEMIANALYTIC) > snr)
    if not np.any(tests):
        raise ValueError(
            f"{table.place} has no found injection. Check the thresholds, and that it has "
            "ifar_* or *_far columns."
        )
    return np.any(tests, axis=0)


def _scalar(table: Table, argument: str, *names: str) -> float:
    for name in names:
        if name in table.scalars:
            return float(np.squeeze(table.scalars[name]))
    raise ValueError(
        f"{table.place} lacks the attribute {names[0]!r}. Give its value as {argument}."
    )
