"""The catalogues and models that are timed."""

import dataclasses
import itertools
import pathlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import likelihood_engine as le
from likelihood_engine import gw

from . import ordinary

Table = dict[str, np.ndarray]
GWTC3_POINT = {
    **{
        "alpha": 3.4,
        "beta": 1.1,
        "mmin": 5.1,
        "mmax": 87.0,
        "lam": 0.04,
        "mpp": 34.0,
        "sigpp": 3.6,
    },
    **{
        "delta_m": 4.8,
        "mu_chi": 0.28,
        "sigma_chi": 0.03,
        "xi_spin": 0.66,
        "sigma_spin": 1.5,
        "lamb": 2.7,
    },
}
GWTC4_POINT = {
    **{"alpha_1": 1.7, "alpha_2": 4.5, "break_mass": 36.0, "lam_0": 0.36, "lam_1": 0.59},
    **{"mpp_1": 9.8, "sigpp_1": 0.7, "mpp_2": 33.0, "sigpp_2": 4.0, "beta": 1.2, "lamb": 3.2},
    **{"mlow_1": 5.0, "delta_m_1": 4.3, "mlow_2": 3.5, "delta_m_2": 4.9},
    **{"mu_chi": 0.1, "sigma_chi": 0.3, "xi_spin": 0.6, "mu_spin": 0.3, "sigma_spin": 0.8},
}
KNOTS = np.linspace(-6, 6, 1000)


def gaussian(params: Any, sample: Any) -> Any:
    squares = sum(((sample[name] - params["mu"]) / params["sigma"]) ** 2 for name in "wxyz")
    return -0.5 * squares - 4 * jnp.log(params["sigma"])


def spline(params: Any, sample: Any) -> Any:
    return gw.spline(sample["x"], KNOTS, params["heights"])


MODELS = {
    "gwtc3": (gw.gwtc3, GWTC3_POINT),
    "gaussian": (gaussian, {"mu": 0.1, "sigma": 1.2}),
    "spline": (spline, {"heights": -0.5 * KNOTS**2}),
}


@dataclasses.dataclass
class Workload:
    """Every table has the column ``log_prior``."""

    model: Callable[..., Any]
    params: Any
    events: list[Table]
    found: Table | None = None
    generated: float = 0.0
    has_rows: bool = False
    """Whether the one table is plain rows."""
    has_own: bool = False
    """Whether each event has a parameter of its own, which the column ``own`` indexes."""

    @property
    def samples(self) -> int:
        return sum(len(table["log_prior"]) for table in [*self.events, self.found] if table)

    def likelihood(self, library: Any = le, **options: Any) -> le.Likelihood:
        prior = {"log_ref_prior": lambda table: table["log_prior"]}
        selection = self.found and library.Injections(self.found, total=self.generated, **prior)
        tables = self.events
        if self.has_own:
            prior |= {"event_data": {"own": [table["own"][0] for table in tables]}}
            tables = [{n: x for n, x in table.items() if n != "own"} for table in tables]
        events = library.Rows(tables[0]) if self.has_rows else library.Events(tables, **prior)
        return library.Likelihood(self.model, events, self.params, selection=selection, **options)


def _table(model: str, count: int, random: np.random.Generator) -> Table:
    if model != "gwtc3":
        columns = {
            name: random.normal(random.normal(0, 0.5), 0.7, count)
            for name in ("wxyz" if model == "gaussian" else "x")
        }
    else:
        mass = np.clip(random.lognormal(np.log(random.uniform(10, 50)), 0.2, count), 7, 95)
        columns = {
            "mass_1_source": mass,
            "mass_ratio": random.uniform(0.4, 1, count),
            "redshift": random.uniform(0.05, 1.2, count),
        }
        for i in "12":
            columns |= {
                f"a_{i}": random.uniform(0.01, 0.99, count),
                f"cos_tilt_{i}": random.uniform(-1, 1, count),
            }
    return columns | {"log_prior": random.normal(0, 0.1, count)}


def own_means(params: Any, sample: Any) -> Any:
    return -0.5 * ((sample["x"] - params["means"][sample["own"]]) / params["sigma"]) ** 2


def spectral_siren() -> tuple[Any, dict[str, float]]:
    """gwpopulation's ``CosmoModel`` through our wrapper."""
    import gwpopulation
    from gwpopulation.experimental.cosmo_models import CosmoModel

    gwpopulation.set_backend("jax")
    mass = gwpopulation.models.mass.SinglePeakSmoothedMassDistribution(
        mmin=2, mmax=100, cache=False
    )
    redshift = gwpopulation.models.redshift.PowerLawRedshift(z_max=2.3, cosmo_model="FlatwCDM")
    params = {name: GWTC3_POINT[name] for name in [*mass.variable_names, "lamb"]}
    model = gw.from_gwpopulation(CosmoModel([mass, redshift], cosmo_model="FlatwCDM"))
    return model, params | {"H0": 70.0, "Om0": 0.3, "w0": -1.0}


def kokab_mixture() -> tuple[Any, dict[str, float]]:
    """GWKokab's own distribution, of four power laws and eight Gaussians in the two masses."""
    from gwkokab.models import NPowerlawMGaussian

    params = {f"log_rate_{i}": 0.1 * i for i in range(12)}
    for i in range(4):
        shape = {"alpha": 1.0 + i / 2, "beta": 1.0, "mmin": 2.0, "mmax": 100.0}
        params |= {f"{name}_pl_{i}": value for name, value in shape.items()}
    for i, mass in itertools.product(range(8), ("m1", "m2")):
        shape = {"loc": 10.0 + 5 * i, "scale": 3.0, "low": 2.0, "high": 100.0}
        params |= {f"{mass}_{name}_g_{i}": value for name, value in shape.items()}

    def model(params: Any, sample: Any) -> Any:
        return model.law(params).log_prob(sample["masses"])

    model.law = lambda params: NPowerlawMGaussian(4, 8, validate_args=True, **params)
    return model, params


def _in_the_detector(table: Table) -> Table:
    z = table["redshift"]
    seen = {
        "mass_1_detector": table["mass_1_source"] * (1 + z),
        "luminosity_distance": 4500 * z * (1 + z / 2),
    }
    return seen | {name: table[name] for name in ("mass_ratio", "log_prior")}


def simulated(
    model: str, events: int = 1, samples: int | list[int] = 0, injections: int = 0, rows: int = 0
) -> Workload:
    """``samples`` is each event's count, or the range that the counts are drawn from."""
    random = np.random.default_rng(0)
    counts = (
        random.integers(*samples, events)
        if isinstance(samples, list)
        else [samples or rows] * events
    )
    if model in ordinary.MODELS:
        function, params, columns = ordinary.MODELS[model]()
        tables = [
            {name: random.uniform(size=(n, *shape)) for name, shape in columns.items()}
            | {"log_prior": np.zeros(n)}
            for n in counts
        ]
        return Workload(function, params, tables, has_rows=rows > 0)
    if model == "own_means":
        tables = [_table(model, n, random) | {"own": np.full(n, i)} for i, n in enumerate(counts)]
        return Workload(
            own_means, {"means": np.zeros(events) + 0.1, "sigma": 1.2}, tables, has_own=True
        )
    if model == "kokab":
        tables = [_table("gwtc3", n, random) for n in counts]
        pairs = [
            x["mass_1_source"][:, None] * np.stack([x["mass_ratio"] ** 0, x["mass_ratio"]], 1)
            for x in tables
        ]
        return Workload(
            *kokab_mixture(),
            [{"masses": m, "log_prior": x["log_prior"]} for m, x in zip(pairs, tables)],
        )
    if model == "spectral_siren":
        return Workload(
            *spectral_siren(), [_in_the_detector(_table("gwtc3", n, random)) for n in counts]
        )
    found = _table(model, injections, random) if injections else None
    return Workload(
        *MODELS[model], [_table(model, n, random) for n in counts], found, 100.0 * injections
    )


def real(folder: pathlib.Path) -> Workload:
    import h5py

    def tidy(table: Table) -> Table:
        table = {name: np.asarray(values, float) for name, values in table.items()}
        table.pop("mass_2", None)
        return {
            "mass_1_source": table.pop("mass_1"),
            "log_prior": np.log(table.pop("prior")),
        } | table

    from likelihood_engine.io._formats import open_tables

    events = [tidy(table.read(None)) for table in open_tables(folder / "events.h5").values()]
    with h5py.File(folder / "injections.h5") as file:
        generated = float(file["total_generated"][()])
    return Workload(
        *MODELS["gwtc3"], events, tidy(le.io.read_table(folder / "injections.h5")), generated
    )
