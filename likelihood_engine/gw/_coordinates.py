"""From the standard columns to those that a model asks for, with the reference density."""

import dataclasses
from collections.abc import Container
from typing import Any

import numpy as np

from .._data.events import Samples, with_conventions, with_ref_prior_columns
from .._data.tables import Columns
from .._messages import choices
from ._cosmology import NAMED, OF_THE_LVK, Cosmology, cosmology_of
from ._isotropic import chi_eff_chi_p_prior, chi_eff_prior, precession_factor

SPINS: list[Any] = [True, False, "chi_eff", "chi_eff_chi_p"]
FRAMES: list[Any] = ["source", "detector"]
COMPONENTS = ("a_1", "cos_tilt_1", "a_2", "cos_tilt_2")
UNITS = {"mass_1_source": "Msun", "mass_1_detector": "Msun", "luminosity_distance": "Mpc"}


def magnitude_and_cos_tilt(
    x: np.ndarray, y: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    magnitude = np.sqrt(x**2 + y**2 + z**2)
    return magnitude, z / magnitude


def heavier_first(masses: list[np.ndarray], spins: Columns) -> Columns:
    """Where the second mass is the greater, the two are swapped with their spins."""
    swap = masses[1] > masses[0]
    partners = dict(zip(COMPONENTS, COMPONENTS[2:] + COMPONENTS[:2]))
    table = {
        "mass_1_source": np.maximum(*masses),
        "mass_ratio": np.minimum(*masses) / np.maximum(*masses),
    }
    return table | {n: np.where(swap, spins[partners.get(n, n)], x) for n, x in spins.items()}


def effective_spins_of(table: Columns) -> Columns:
    q, (a_1, cos_1, a_2, cos_2) = table["mass_ratio"], (table[name] for name in COMPONENTS)
    in_plane = a_1 * np.sqrt(1 - cos_1**2), precession_factor(q) * a_2 * np.sqrt(1 - cos_2**2)
    return {"chi_eff": (a_1 * cos_1 + q * a_2 * cos_2) / (1 + q), "chi_p": np.maximum(*in_plane)}


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """The options that the two readers share."""

    spins: bool | str = True
    a_max: float = 1.0
    frame: str = "source"
    cosmology: Cosmology | str = OF_THE_LVK

    def __post_init__(self) -> None:
        for name, value, allowed in [("spins", self.spins, SPINS), ("frame", self.frame, FRAMES)]:
            if value not in allowed:
                raise ValueError(f"{name} is {value!r}. {choices(value, allowed)}")
        chi_eff_prior(0.0, 1.0, self.a_max)  # This refuses a magnitude that no spin has.
        if cosmology_of(self.cosmology) != NAMED[OF_THE_LVK] and self.frame == "detector":
            raise ValueError(
                'The detector frame needs no cosmology. Leave it out, or use frame="source".'
            )

    @property
    def conventions(self) -> dict[str, Any]:
        """As plain values, to compare between the events and the injections."""
        return vars(self) | {"cosmology": cosmology_of(self.cosmology)}

    def described(self, samples: Samples, conventions: dict[str, Any]) -> Samples:
        """The samples, which then say how they were read and what their prior is a density in."""
        spins: Any = {True: COMPONENTS, False: (), "chi_eff": ["chi_eff"]}
        of_spins = spins.get(self.spins, ["chi_eff", "chi_p"])
        others = ["mass_1_source", "mass_ratio", "redshift"]
        if self.frame == "detector":
            others = ["mass_1_detector", "mass_ratio", "luminosity_distance"]
        remedy = (
            'Give both readers spins=False, or spins="chi_eff" for a model of that alone, and what '
            "is left out is then taken to be as it is for isotropic spins."
        )
        with_ref_prior_columns(samples, [*others, *of_spins], dict.fromkeys(of_spins, remedy))
        return with_conventions(samples, self.conventions | conventions)

    def convert(self, table: Columns, log_density: np.ndarray) -> tuple[Columns, np.ndarray]:
        """``table`` is in the LVK's source frame, and ``log_density`` in all of its columns.

        A table without component spins has a density that says nothing of spins. One that has
        ``luminosity_distance`` and its ``distance_derivative`` is taken at its word.
        """
        table = dict(table)
        if self.spins is not True:
            log_density = log_density + self._without_components(table)
        own, z, cosmology = NAMED[OF_THE_LVK], table["redshift"], cosmology_of(self.cosmology)
        given = table.pop("luminosity_distance", None), table.pop("distance_derivative", None)
        if self.frame == "source" and cosmology == own:
            return table, log_density
        distance = own.luminosity_distance(z) if given[0] is None else given[0]
        log_density = log_density - np.log(
            (1 + z) * (own.distance_derivative(z) if given[1] is None else given[1])
        )
        mass, _ = table.pop("mass_1_source") * (1 + z), table.pop("redshift")
        if self.frame == "detector":
            return {"mass_1_detector": mass, "luminosity_distance": distance} | table, log_density
        z = cosmology.redshift(distance)
        log_density = log_density + np.log((1 + z) * cosmology.distance_derivative(z))
        return {"mass_1_source": mass / (1 + z), "redshift": z} | table, log_density

    def _without_components(self, table: Columns) -> np.ndarray | float:
        """Whatever the model leaves out is taken to be as it is for isotropic spins."""
        change = 0.0
        if "a_1" in table:
            table |= effective_spins_of(table) if self.spins else {}
            change = 2 * np.log(2 * self.a_max)
        for name in (*COMPONENTS, *(["chi_p"] if self.spins != "chi_eff_chi_p" else [])):
            table.pop(name, None)
        if self.spins == "chi_eff":
            return change + chi_eff_prior(table["chi_eff"], table["mass_ratio"], self.a_max)
        if self.spins:
            spins = table["chi_eff"], table["chi_p"], table["mass_ratio"]
            return change + chi_eff_chi_p_prior(*spins, self.a_max)
        return change


def derived_spins(columns: Container[str]) -> dict[str, Any]:
    """The quantities that papers show, as functions of a sample, if it has the spins' parts."""

    def chi_eff(s: Any) -> Any:
        aligned = s["a_1"] * s["cos_tilt_1"] + s["mass_ratio"] * s["a_2"] * s["cos_tilt_2"]
        return aligned / (1 + s["mass_ratio"])

    needed = "mass_ratio", "a_1", "a_2", "cos_tilt_1", "cos_tilt_2"
    return {"chi_eff": chi_eff} if all(name in columns for name in needed) else {}


def derived_masses(columns: Container[str]) -> dict[str, Any]:
    """Likewise the second mass."""
    if "mass_1_source" in columns and "mass_ratio" in columns:
        return {"mass_2_source": lambda s: s["mass_1_source"] * s["mass_ratio"]}
    return {}
