"""The catalogues and models that are timed."""

import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import likelihood_engine as le
from likelihood_engine import gw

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
    params: dict[str, Any]
    events: list[Table]
    found: Table | None = None
    generated: float = 0.0

    @property
    def samples(self) -> int:
        return sum(len(table["log_prior"]) for table in [*self.events, self.found] if table)

    def likelihood(self, library: Any = le, **options: Any) -> le.Likelihood:
        prior = {"log_ref_prior": lambda table: table["log_prior"]}
        selection = self.found and library.Injections(self.found, total=self.generated, **prior)
        events = library.Events(self.events, **prior)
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


def simulated(model: str, events: int, samples: int | list[int], injections: int = 0) -> Workload:
    """``samples`` is each event's count, or the range that the counts are drawn from."""
    random = np.random.default_rng(0)
    counts = random.integers(*samples, events) if isinstance(samples, list) else [samples] * events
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
