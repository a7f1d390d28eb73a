"""The integrals for 200 draws of the real GWTC-3 run, and a model of components beside its sum."""

import argparse
import functools
import importlib
import pathlib
import runpy
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr

import likelihood_engine as le
from likelihood_engine._engine import offer_all_cores

from . import timing, workloads
from .regression import load

_DRAWS = 200


def integrals(library: Any, work: workloads.Workload, result: xr.DataTree) -> None:
    """A first call compiles, and the second does not."""
    gw, analysis = (importlib.import_module(f"{library.__name__}.{x}") for x in ("gw", "analysis"))
    pair = work.likelihood(library), result
    calls = {
        "merger_rates": functools.partial(gw.merger_rates, *pair, redshift=0.2),
        "conditional_density": functools.partial(
            analysis.conditional_density, *pair, "mass_ratio", given={"mass_1_source": 30.0}
        ),
    }
    for name, call in calls.items():
        seconds = [timing.seconds_for(functools.partial(call, draws=_DRAWS)) for _ in range(2)]
        print(f"{name} of {library.__path__[0]}: {seconds[0]:.2f} s, and then {seconds[1]:.2f} s")


def components(work: workloads.Workload) -> None:
    models = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "configs/binaries/models.py"))
    params = work.params | {"transition": 30.0, "mu_light": 0.0, "mu_heavy": 0.1}
    params |= {"sigma_light": 0.1, "sigma_heavy": 0.3}
    tables = [table | {"chi_eff": table["a_1"] * table["cos_tilt_1"]} for table in work.events]
    events = le.Events(tables, log_ref_prior=0.0)
    parts = models["spin_transition"]
    forms = parts, lambda p, s: jnp.logaddexp(*parts(p, s).values())
    batch = timing.batch_of(params, 16)
    for quantity in ("value", "gradient"):
        calls = {}
        for index, model in enumerate(forms):
            built = le.Likelihood(model, events, params)
            program, _ = timing.compile_batched(
                lambda p, x: x(p), batch, built, quantity != "value"
            )
            calls[index] = functools.partial(program, batch, built)
        ratio = np.divide(*timing.interleaved(calls, 4).values())
        print(f"The {quantity} of components takes {ratio:.3f} times as long as that of their sum.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, required=True, help="the catalogue's folder")
    parser.add_argument("--result", type=pathlib.Path, required=True, help="its posterior.nc")
    parser.add_argument("--beside", type=pathlib.Path, help="another checkout")
    arguments = parser.parse_args()
    offer_all_cores()
    print(timing.machine())
    work = workloads.real(arguments.data)
    # Only the draws are kept, since the workload's likelihood has no variance limit.
    draws = le.io.read_result(arguments.result)["posterior"].to_dataset()
    for library in (le, load(arguments.beside), le) if arguments.beside else (le,):
        integrals(library, work, xr.DataTree.from_dict({"posterior": draws}))
    components(work)


if __name__ == "__main__":
    main()
