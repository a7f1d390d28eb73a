"""Mock catalogues of binaries from any model, in the layouts of the LVK's files.

A binary's signal-to-noise ratio is ``8 (Mc / 25)^(5/6) (2500 Mpc / dL)``, for the chirp mass in the
detector's frame. Its logarithm is measured with normal noise, which stands for the orientation too,
and it is detected above 8. The log chirp mass, the mass ratio and the effective spin are measured
with normal noise that falls with the measured ratio. So selection depends on the data alone, and a
posterior can be drawn from exactly.
"""

import csv
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._data.tables import Columns
from .._files import replacing
from .._mocks.detection import FORMAT_VERSION, first_detections, new_hdf5
from ._coordinates import COMPONENTS, Coordinates, effective_spins_of
from ._cosmology import NAMED, OF_THE_LVK
from ._injections import POLAR, YEAR

_COSMOLOGY = NAMED[OF_THE_LVK]
_THRESHOLD, _REACH, _SNR_NOISE = 8.0, 2500 / 25 ** (5 / 6), 0.25
_NOISE = {"log_chirp_mass": 0.08, "mass_ratio": 0.2, "chi_eff": 0.2}
"""At the threshold."""
_QUIETEST = _THRESHOLD * np.exp(-4.5 * _SNR_NOISE)
"""No injection is quieter, since fewer than one in 100,000 of those would be detected."""
_LEAST_RATIO, _FURTHEST = 0.01, 20.0
_MASS_RANGES = [(0.25, 1.0, 300.0), (0.75, 5.0, 80.0)]
"""Primary masses are injected uniformly in their logarithm, with those shares and limits."""
_POOL = 400_000


class Detections(NamedTuple):
    table: Columns
    log_density: np.ndarray
    """That they were drawn from, in the table's columns."""
    snr: np.ndarray
    """As measured."""
    generated: int


def _chirp_mass(mass_1: Any, q: Any) -> Any:
    return mass_1 * q**0.6 / (1 + q) ** 0.2


def _isotropic(count: int, random: np.random.Generator) -> Columns:
    return {name: random.uniform(0 if name[0] == "a" else -1, 1, count) for name in COMPONENTS}


def _inject(count: int, random: np.random.Generator) -> tuple[Columns, np.ndarray, np.ndarray]:
    """Binaries, their log density, and their true signal-to-noise ratio.

    The ratio is drawn in place of the redshift, so that few injections are wasted.
    """
    shares, lows, highs = np.transpose(_MASS_RANGES)
    which = random.choice(len(shares), count, p=shares)
    mass = lows[which] * (highs / lows)[which] ** random.uniform(size=count)
    within = (mass[:, None] >= lows) & (mass[:, None] <= highs)
    q = random.uniform(_LEAST_RATIO, 1, count)
    snr = _QUIETEST * random.uniform(size=count) ** (-1 / 2)
    grid = np.geomspace(1e-7, _FURTHEST, 20_000)
    faintness = np.log(_COSMOLOGY.luminosity_distance(grid) / (1 + grid) ** (5 / 6))
    wanted = np.log(_THRESHOLD * _REACH * _chirp_mass(mass, q) ** (5 / 6) / snr)
    z = np.exp(np.interp(wanted, faintness, np.log(grid)))
    steepness = np.interp(wanted, faintness, np.gradient(faintness, grid))
    density = within @ (shares / np.log(highs / lows)) / mass / (1 - _LEAST_RATIO) / 4
    density *= 2 * (_QUIETEST / snr) ** 2 * steepness
    table = {"mass_1_source": mass, "mass_ratio": q, "redshift": z} | _isotropic(count, random)
    return table, np.log(density), np.where(wanted < faintness[-1], snr, 0)


def detect(wanted: int, random: np.random.Generator) -> Detections:
    """The first so many injections that are found."""

    def draw() -> tuple[Any, np.ndarray]:
        table, log_density, snr = _inject(min(10 * wanted + 1000, 2**20), random)
        snr *= np.exp(random.normal(0, _SNR_NOISE, len(snr)))
        return (table, log_density, snr), snr > _THRESHOLD

    (table, log_density, snr), generated = first_detections(draw, wanted)
    return Detections(table, log_density, snr, generated)


def draw_events(
    log_model: Callable[[Columns], Any],
    coordinates: Coordinates,
    count: int,
    random: np.random.Generator,
) -> tuple[Detections, float]:
    """Detections from a population, and its selection. They are chosen from a pool by weight."""
    pool = detect(max(_POOL, 1000 * count), random)
    with np.errstate(all="ignore"):
        columns, log_density = coordinates.convert(pool.table, pool.log_density)
        weights = np.exp(np.asarray(log_model(columns), float) - log_density)
    if coordinates.spins is not True:
        weights[np.maximum(pool.table["a_1"], pool.table["a_2"]) > coordinates.a_max] = 0
    if not np.isfinite(weights).all() or weights.sum() ** 2 <= 3 * count * np.sum(weights**2):
        raise ValueError(
            "At the truth the model is NaN, or too narrow for the mock's binaries, whose primaries "
            "are from 1 to 300 solar masses. Check [truth], or ask for fewer events."
        )
    chosen = random.choice(len(weights), count, p=weights / weights.sum())
    events = jax.tree.map(lambda x: x[chosen], pool[:3])
    return Detections(*events, pool.generated), weights.sum() / pool.generated  # type: ignore[call-arg]


def posterior_samples(
    true: Columns, snr: float, count: int, a_max: float, random: np.random.Generator
) -> Columns:
    """Measure one binary, and draw from its posterior under the ``"euclidean"`` prior.

    That prior is ``Mc^4.5 snr^-3 (1 + q)^0.4 q^-1.2`` in the measured quantities, so it only moves
    the normals in the two logarithms. The mass ratio and the spins are drawn by rejection.
    """
    chirp = _chirp_mass(true["mass_1_source"] * (1 + true["redshift"]), true["mass_ratio"])
    values = {"log_chirp_mass": np.log(chirp)} | true | effective_spins_of(true)
    widths = {name: noise * _THRESHOLD / min(snr, 4 * _THRESHOLD) for name, noise in _NOISE.items()}
    seen = {name: random.normal(values[name], width) for name, width in widths.items()}
    grid = np.geomspace(_LEAST_RATIO, 1, 4001)
    middles = (grid[1:] + grid[:-1]) / 2
    cells = (1 + middles) ** 0.4 * middles**-1.2 * np.diff(grid)
    cells *= np.exp(-0.5 * ((middles - seen["mass_ratio"]) / widths["mass_ratio"]) ** 2)
    running, parts = np.append(0, np.cumsum(cells)), list[Columns]()
    while sum(len(part["a_1"]) for part in parts) < count:
        tried = _isotropic(4 * count + 10_000, random)
        tried |= {name: a_max * tried[name] for name in ("a_1", "a_2")}
        tried["mass_ratio"] = np.interp(
            random.uniform(0, running[-1], len(tried["a_1"])), running, grid
        )
        misses = (effective_spins_of(tried)["chi_eff"] - seen["chi_eff"]) / widths["chi_eff"]
        kept = random.uniform(size=len(misses)) < np.exp(-0.5 * misses**2)
        parts.append({name: x[kept] for name, x in tried.items()})
    table = jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)
    q, width = table.pop("mass_ratio"), widths["log_chirp_mass"]
    chirp = np.exp(random.normal(seen["log_chirp_mass"] + 4.5 * width**2, width, count))
    ratios = snr * np.exp(random.normal(-3 * _SNR_NOISE**2, _SNR_NOISE, count))
    mass, distance = chirp / _chirp_mass(1.0, q), _THRESHOLD * _REACH * chirp ** (5 / 6) / ratios
    return {"mass_1": mass, "mass_2": q * mass, "luminosity_distance": distance} | table


def _write_hdf5(path: pathlib.Path, name: str, columns: Columns, **attributes: Any) -> None:
    with new_hdf5(path, **attributes) as file:
        file[name] = np.rec.fromarrays(list(columns.values()), dtype=[(n, float) for n in columns])


def _false_alarm_rate(snr: Any) -> Any:
    """One a year at the threshold."""
    return np.exp(np.maximum(4 * (_THRESHOLD - snr), -25))


def write_catalogue(
    log_model: Callable[[Columns], Any],
    is_a_rate: bool,
    coordinates: Coordinates,
    paths: list[pathlib.Path],
    *,
    events: int,
    samples: int,
    injections: int,
    seed: int,
) -> None:
    """``paths`` are the events' folder, their table, and the file of injections."""
    for_events, for_injections = np.random.default_rng(seed).spawn(2)
    drawn, selection = draw_events(log_model, coordinates, events, for_events)
    # A rate density sets the time in which so many events are expected. Otherwise it is a year.
    years = events / selection if is_a_rate else 1.0
    write_events(drawn, samples, coordinates.a_max, paths[0], paths[1], for_events)
    write_injections(detect(injections, for_injections), years, paths[2], for_injections)


def write_events(
    events: Detections,
    samples: int,
    a_max: float,
    folder: pathlib.Path,
    table: pathlib.Path,
    random: np.random.Generator,
) -> None:
    """A file in PESummary's layout for each event, and their table with the true values."""
    rows = []
    for index, snr in enumerate(events.snr):
        name, true = f"MOCK{index:05}", {n: x[index] for n, x in events.table.items()}
        drawn = posterior_samples(true, snr, samples, a_max, random)
        _write_hdf5(folder / f"{name}.h5", "Mock/posterior_samples", drawn)
        row = {
            "name": name,
            "far": _false_alarm_rate(snr),
            "p_astro": 1.0,
            "label": "Mock",
            "distance_prior": "euclidean",
        }
        rows.append(
            row | {f"true_{n}": x for n, x in true.items()} | {"format_version": FORMAT_VERSION}
        )
    with replacing(table) as draft, draft.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_injections(
    found: Detections, years: float, path: pathlib.Path, random: np.random.Generator
) -> None:
    """In the layout of GWTC-4's mixtures with polar spins."""
    table, mass = found.table, found.table["mass_1_source"]
    columns = {
        "mass1_source": mass,
        "mass2_source": mass * table["mass_ratio"],
        "redshift": table["redshift"],
    }
    log_density = found.log_density - np.log(mass)
    for i in "12":
        tilt = np.arccos(table[f"cos_tilt_{i}"])
        columns |= {f"spin{i}_magnitude": table[f"a_{i}"], f"spin{i}_polar_angle": tilt}
        columns[f"spin{i}_azimuthal_angle"] = random.uniform(0, 2 * np.pi, len(mass))
        log_density += np.log(np.sin(tilt) / (2 * np.pi))
    columns |= {
        POLAR: log_density,
        "weights": np.ones(len(mass)),
        "mock_far": _false_alarm_rate(found.snr),
    }
    _write_hdf5(
        path, "events", columns, total_generated=found.generated, total_analysis_time=years * YEAR
    )
