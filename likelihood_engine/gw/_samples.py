"""The LVK's posterior samples, as source-frame columns with their reference prior."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data import Events
from .._data.tables import Columns, LogWeights, looks_like_a_weight
from .._messages import choices
from ..io._event_files import Files
from ..io._events import Reading, data_from, events_from, refuse_weights
from ..io._formats import Label
from ..io._table import Table, read_rows
from ._coordinates import Coordinates, heavier_first, magnitude_and_cos_tilt
from ._cosmology import FURTHEST, NAMED, OF_THE_LVK, Cosmology
from ._mass_columns import mass_columns, source_masses

_DISTANCE_PRIORS = ("euclidean", "comoving")
_FRAMES = ("detector", "source")
_ROWS_JUDGED = 256


def read_events(
    files: Files,
    *,
    distance_prior: str | Mapping[str, str],
    label: Label = None,
    mass_frame: str | None = None,
    spins: bool | str = True,
    subsample: int | None = None,
    seed: int | None = None,
    log_weights: LogWeights = None,
    event_data: Any = None,
    frame: str = "source",
    cosmology: Cosmology | str = OF_THE_LVK,
    a_max: float = 1.0,
    exclude: Sequence[str] = (),
) -> Events:
    """Events with the columns of the standard models, from parameter-estimation files.

    The reference prior is ``p(z) (1 + z)^2 m1 / 4``: uniform in detector-frame masses and in spin
    magnitudes, with isotropic spins. The other arguments are those of ``io.read_events``.

    Args:
        distance_prior: What the samples were drawn under, for all events or by event name.
            ``"euclidean"`` is ``dL^2``, and ``"comoving"`` is ``dVc/dz / (1 + z)``.
        mass_frame: ``"detector"`` or ``"source"``, for files whose columns do not say.
        spins: False leaves the spins out, so that their population is the reference prior.
            ``"chi_eff"`` and ``"chi_eff_chi_p"`` give those columns in place of the components.
        frame: ``"detector"`` gives ``mass_1_detector`` and ``luminosity_distance``, in Mpc.
        cosmology: The one in which to give the source frame. The default is the files' own.
        a_max: The greatest spin magnitude that the samples' prior allowed.
        log_weights: A column's name, or a function of a table that also has the file's columns
            whose names suggest weights.
    """
    if mass_frame not in (None, *_FRAMES):
        raise ValueError(f"mass_frame is {mass_frame!r}. {choices(mass_frame, _FRAMES)}")

    coordinates = Coordinates(spins, a_max, frame, cosmology)

    def plan(name: str, table: Table) -> Reading:
        prior = distance_prior.get(name) if isinstance(distance_prior, Mapping) else distance_prior
        if prior not in _DISTANCE_PRIORS:
            raise ValueError(
                f"The distance_prior of event {name!r} is {prior!r}. "
                f"{choices(prior, _DISTANCE_PRIORS)}"
            )
        roles, spin_roles = mass_columns(table, mass_frame), _spin_columns(table, spins)
        roles |= _distance(table, (frame, cosmology) != ("source", OF_THE_LVK)) | spin_roles
        if spins:
            _require_precessing(table, spin_roles)
        if log_weights is None:
            refuse_weights(table)
        kept = list(filter(looks_like_a_weight, table.columns)) if callable(log_weights) else []
        kept += [log_weights] if isinstance(log_weights, str) else []
        columns = table.select([*roles.values(), *kept])
        for own in (own for own, column in columns.items() if len(column.shape) > 1):
            raise ValueError(
                f"{table.place}: {own!r} has the shape {columns[own].shape}, as a sampler's "
                "walkers and steps do. Save the posterior with one number for each sample."
            )

        def convert(rows: Columns) -> Columns:
            return _convert(prior, coordinates, rows) | {name: rows[name] for name in kept}

        chosen = roles | {name: name for name in kept}
        return Reading({role: columns[own] for role, own in chosen.items()}, convert)

    options: Any = {
        "label": label,
        "subsample": subsample,
        "seed": seed,
        "log_weights": log_weights,
        "exclude": exclude,
    }
    prior = operator.itemgetter("log_ref_prior")
    events = events_from(files, plan, prior, data=data_from(event_data), **options)
    return coordinates.described(events, {})


def _distance(table: Table, needs_distance: bool) -> dict[str, str]:
    distances = "luminosity_distance", "luminosity_distance_Mpc", "distance", "dist"
    if redshift := table.find("redshift", "z"):
        distance = table.find(*distances) if needs_distance else None
        return {"redshift": redshift} | ({"distance": distance} if distance else {})
    return {"distance": table.require(*distances)}


def _spin_columns(table: Table, spins: bool | str) -> dict[str, str]:
    roles: dict[str, str] = {}
    for i in "12" if spins else "":
        forms = [
            {"a": [f"a_{i}", f"a{i}", f"spin{i}"], "cos_tilt": [f"cos_tilt_{i}", f"costilt{i}"]},
            {
                "a": [f"a_{i}", f"a{i}", f"spin{i}_a"],
                "tilt": [f"tilt_{i}", f"tilt{i}", f"spin{i}_polar"],
            },
            {
                axis: [f"spin_{i}{axis}", f"spin{i}{axis}", f"a{i}{axis}", f"s{i}{axis}"]
                for axis in "xyz"
            },
        ]
        found = ({f"{role}_{i}": table.find(*names) for role, names in f.items()} for f in forms)
        whole: Any = next((form for form in found if all(form.values())), None)
        if whole is None and isinstance(spins, str):
            return {name: table.require(name) for name in ("chi_eff", "chi_p") if name in spins}
        if whole is None:
            raise ValueError(
                f"{table.place} has no magnitude and tilt for spin {i}. Give spins=False."
            )
        roles |= whole
    return roles


def _spins(raw: Columns) -> Columns:
    spins: Columns = {name: raw[name] for name in ("chi_eff", "chi_p") if name in raw}
    for i in "12":
        if f"x_{i}" in raw:
            spins[f"a_{i}"], spins[f"cos_tilt_{i}"] = magnitude_and_cos_tilt(
                *(raw[f"{axis}_{i}"] for axis in "xyz")
            )
        elif f"a_{i}" in raw:
            spins[f"a_{i}"] = raw[f"a_{i}"]
            spins[f"cos_tilt_{i}"] = (
                np.cos(raw[f"tilt_{i}"]) if f"tilt_{i}" in raw else raw[f"cos_tilt_{i}"]
            )
    return spins


def _require_precessing(table: Table, roles: dict[str, str]) -> None:
    """The reference prior is isotropic. No file says what the prior of aligned spins was."""
    if "chi_eff" in roles:  # There are no components, but other columns may show the same.
        roles = {"chi_p": own} if (own := table.find("chi_p")) else {}
    columns = table.select(roles.values()) if roles else {}
    raw = {role: read_rows(columns[own], slice(_ROWS_JUDGED)) for role, own in roles.items()}
    if any(x.dtype.kind not in "iuf" for x in raw.values()):
        return  # Validation names the column.
    with np.errstate(invalid="ignore"):
        spins = _spins(raw)
        in_plane = [spins["chi_p"]] if "chi_p" in spins else []
        for i in "12" if "a_1" in spins else "":
            is_along = (spins[f"a_{i}"] == 0) | (abs(spins[f"cos_tilt_{i}"]) > 1 - 1e-6)
            in_plane.append(~is_along)
    has_only_z = not roles and table.find("spin_1z", "spin1z", "a1z", "s1z", "chi_1")
    if has_only_z or not all(x.any() for x in in_plane):
        raise ValueError(
            f"{table.place} is from an analysis with aligned spins or none, so its reference prior "
            "is not the isotropic one. Use a precessing analysis, or give spins=False."
        )


def _convert(distance_prior: str, coordinates: Coordinates, rows: Columns) -> Columns:
    if any(values.dtype.kind not in "iuf" for values in rows.values()):
        return rows  # Validation names the column.
    raw = {name: values.astype(float) for name, values in rows.items()}
    cosmology = NAMED[OF_THE_LVK]
    with np.errstate(all="ignore"):  # Validation names any sample that is not finite.
        z = raw["redshift"] if "redshift" in raw else cosmology.redshift(raw["distance"])
        z = np.where((z > 0) & (z <= FURTHEST), z, np.nan)
        masses = source_masses(raw, z)
        spins = _spins(raw)
        table = heavier_first(masses, spins) | {"redshift": z}
        if "distance" in raw:
            table["luminosity_distance"] = raw["distance"]
        if distance_prior == "euclidean":
            log_prior = np.log(
                cosmology.luminosity_distance(z) ** 2 * cosmology.distance_derivative(z) / 1e9
            )
        else:
            log_prior = cosmology.log_comoving_volume(z) - np.log1p(z)
        log_prior += 2 * np.log1p(z) + np.log(table["mass_1_source"])
        log_prior -= 2 * np.log(2 * coordinates.a_max) * ("a_1" in table)
        table, log_prior = coordinates.convert(table, log_prior)
    return table | {"log_ref_prior": log_prior}
