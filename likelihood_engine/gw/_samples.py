"""The LVK's posterior samples, as source-frame columns with their reference prior."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._data import Events
from .._data.tables import Columns, LogWeights, looks_like_a_weight, unused_weights
from .._messages import choices
from ..io._events import Files, Reading, WeightsNotice, data_from, events_from
from ..io._formats import Label
from ..io._table import Table

_DISTANCE_PRIORS = ("euclidean", "comoving")
_FRAMES = ("detector", "source")
_FURTHEST = 100.0


@functools.cache
def _cosmology() -> dict[str, Callable[..., np.ndarray]]:
    """Splines in the cosmology of the LVK's parameter estimation, between logarithms."""
    from astropy.cosmology import FlatLambdaCDM
    from scipy.interpolate import CubicSpline

    cosmology, z = FlatLambdaCDM(H0=67.9, Om0=0.3065), np.geomspace(1e-6, _FURTHEST, 2000)
    distance = cosmology.luminosity_distance(z).value
    growth = distance / (1 + z) + (1 + z) * cosmology.hubble_distance.value / cosmology.efunc(z)
    volume = 4 * np.pi * cosmology.differential_comoving_volume(z).value
    curves = {
        "redshift": (distance, z),
        "euclidean": (z, distance**2 * growth / 1e9),
        "comoving": (z, volume / (1 + z) / 1e9),
    }
    return {name: CubicSpline(*np.log(pair), extrapolate=False) for name, pair in curves.items()}


def read_events(
    files: Files,
    *,
    distance_prior: str | Mapping[str, str],
    label: Label = None,
    mass_frame: str | None = None,
    spins: bool = True,
    subsample: int | None = None,
    seed: int | None = None,
    log_weights: LogWeights = None,
    event_data: Any = None,
) -> Events:
    """Events with the columns of the standard models, from parameter-estimation files.

    The reference prior is ``p(z) (1 + z)^2 m1 / 4``: uniform in detector-frame masses and in spin
    magnitudes, with isotropic spins. The other arguments are those of ``io.read_events``.

    Args:
        distance_prior: What the samples were drawn under, for all events or by event name.
            ``"euclidean"`` is ``dL^2``, and ``"comoving"`` is ``dVc/dz / (1 + z)``.
        mass_frame: ``"detector"`` or ``"source"``, for files whose columns do not say.
        spins: False leaves the spins out, so that their population is the reference prior.
        log_weights: A column's name, or a function of a table that also has the file's columns
            whose names suggest weights.
    """
    if mass_frame not in (None, *_FRAMES):
        raise ValueError(f"mass_frame is {mass_frame!r}. {choices(mass_frame, _FRAMES)}")

    def plan(name: str, table: Table) -> Reading:
        prior = distance_prior.get(name) if isinstance(distance_prior, Mapping) else distance_prior
        if prior not in _DISTANCE_PRIORS:
            raise ValueError(
                f"The distance_prior of event {name!r} is {prior!r}. "
                f"{choices(prior, _DISTANCE_PRIORS)}"
            )
        roles = _mass_and_distance(table, mass_frame) | (_spin_columns(table) if spins else {})
        if log_weights is None:
            notice_weights(table, ())
        kept = list(filter(looks_like_a_weight, table.columns)) if callable(log_weights) else []
        kept += [log_weights] if isinstance(log_weights, str) else []
        columns = table.select([*roles.values(), *kept])

        def convert(rows: Columns) -> Columns:
            return _convert(prior, rows) | {name: rows[name] for name in kept}

        chosen = roles | {name: name for name in kept}
        return Reading({role: columns[own] for role, own in chosen.items()}, convert)

    notice_weights = WeightsNotice(unused_weights)
    found = files, plan, operator.itemgetter("log_ref_prior"), label, None, subsample, seed
    return events_from(*found, log_weights=log_weights, data=data_from(event_data))


def _mass_and_distance(table: Table, frame: str | None) -> dict[str, str]:
    roles: dict[str, str] = {}
    for i in "12":
        source = table.find(f"mass_{i}_source", f"mass{i}_source", f"m{i}_source", f"srcmass{i}")
        detector = table.find(f"m{i}_detector_frame_Msun", f"mass_{i}_detector")
        if source or detector:
            roles[f"{'source' if source else 'detector'}_{i}"] = str(source or detector)
            continue
        plain = table.require(f"mass_{i}", f"m{i}", f"mass{i}")
        known = frame or ("detector" if table.layout in ("bilby", "pesummary") else None)
        if known is None:
            raise ValueError(
                f"{table.place} does not say which frame {plain!r} is in. "
                'Give mass_frame="detector" or mass_frame="source".'
            )
        roles[f"{known}_{i}"] = plain
    if redshift := table.find("redshift", "z"):
        return roles | {"redshift": redshift}
    distances = "luminosity_distance", "luminosity_distance_Mpc", "distance", "dist"
    return roles | {"distance": table.require(*distances)}


def _spin_columns(table: Table) -> dict[str, str]:
    roles: dict[str, str] = {}
    for i in "12":
        forms = [
            {"a": [f"a_{i}", f"a{i}", f"spin{i}"], "cos_tilt": [f"cos_tilt_{i}", f"costilt{i}"]},
            {"a": [f"a_{i}", f"a{i}"], "tilt": [f"tilt_{i}", f"tilt{i}"]},
            {axis: [f"spin_{i}{axis}", f"spin{i}{axis}", f"a{i}{axis}"] for axis in "xyz"},
        ]
        found = ({f"{role}_{i}": table.find(*names) for role, names in f.items()} for f in forms)
        whole: Any = next((form for form in found if all(form.values())), None)
        if whole is None:
            raise ValueError(
                f"{table.place} has no magnitude and tilt for spin {i}. Give spins=False."
            )
        roles |= whole
    return roles


def magnitude_and_cos_tilt(
    x: np.ndarray, y: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    magnitude = np.sqrt(x**2 + y**2 + z**2)
    return magnitude, z / magnitude


def _convert(distance_prior: str, rows: Columns) -> Columns:
    if any(values.dtype.kind not in "iuf" for values in rows.values()):
        return rows  # Validation names the column.
    raw, curves = {name: values.astype(float) for name, values in rows.items()}, _cosmology()
    with np.errstate(all="ignore"):  # Validation names any sample that is not finite.
        z = (
            raw["redshift"]
            if "redshift" in raw
            else np.exp(curves["redshift"](np.log(raw["distance"])))
        )
        masses = [
            raw[f"source_{i}"] if f"source_{i}" in raw else raw[f"detector_{i}"] / (1 + z)
            for i in "12"
        ]
        log_prior = curves[distance_prior](np.log(z)) + 2 * np.log1p(z) + np.log(masses[0])
        table = {"mass_1_source": masses[0], "mass_ratio": masses[1] / masses[0], "redshift": z}
        for i in "12":
            if f"x_{i}" in raw:
                spin = magnitude_and_cos_tilt(*(raw[f"{axis}_{i}"] for axis in "xyz"))
            elif f"a_{i}" in raw:
                spin = (
                    raw[f"a_{i}"],
                    np.cos(raw[f"tilt_{i}"]) if f"tilt_{i}" in raw else raw[f"cos_tilt_{i}"],
                )
            else:
                continue
            table[f"a_{i}"], table[f"cos_tilt_{i}"] = spin
            log_prior -= np.log(2)
    return table | {"log_ref_prior": log_prior}
