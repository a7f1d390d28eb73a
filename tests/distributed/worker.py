"""One process of a test: ``worker.py TASKS PORT PROCESSES INDEX DEVICES FOLDER``."""

import functools
import gc
import json
import os
import sys

import forms
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Normal, Uniform
from oracle import PARAMS, gaussian, ragged
from problems import SOURCES, many_samples

import likelihood_engine as le
from likelihood_engine._distributed import replicate
from likelihood_engine._posterior import surrogate
from likelihood_engine._posterior.lockstep import in_lockstep, leaders

COUNTS = [4000, *range(1, 90)]
TABLES = ragged(COUNTS)


def build(reads, tables=TABLES):
    def read(event, start, stop):
        reads.append(stop - start)
        return tables[event][start:stop]

    return le.Likelihood(gaussian, le.Events.lazy(COUNTS, read, log_ref_prior=0.0), PARAMS)


def sample(likelihood, sampler, seed=0, chains=2, **options):
    posterior = le.Posterior(likelihood, {"mu": Uniform(-2.0, 2.0), "sigma": Uniform(0.5, 3.0)})
    result = le.sample(
        posterior, sampler=sampler, key=jax.random.key(seed), chains=chains, **options
    )
    return result["posterior"]["mu"].values.tolist()


def value(index, folder):
    reads = []
    likelihood = build(reads)
    total, gradient = jax.value_and_grad(likelihood)(PARAMS)
    return {"value": float(total), "gradient": jax.tree.map(float, gradient), "read": sum(reads)}


def joint(index, folder):
    """Lazy weighted events with data and a term of their own, beside lazy rows."""

    def read(event, start, stop):
        rows = slice(start, stop)
        return {
            "x": forms.X[event][rows],
            "r": forms.PRIORS[event][rows],
            "u": forms.LOG_U[event][rows],
        }

    options = {
        "log_ref_prior": lambda table: table["r"],
        "log_weights": "u",
        "event_data": forms.DATA,
    }
    model, term = (functools.partial(x, xp=jnp) for x in (forms.model, forms.term))
    events = le.Events.lazy(forms.COUNTS, read, **options)
    limit = {"max_variance": 0.01, "taper": True, "selection": forms.injections()}
    sky = le.Likelihood(model, events, forms.POINT, event_term=term, **limit)
    rows = le.Likelihood(gaussian, le.Rows.lazy(4000, lambda *x: TABLES[0][slice(*x)]), PARAMS)
    posterior = le.Posterior([sky, rows], forms.POINT | {"mu": Uniform(-2.0, 2.0)})
    total, gradient = jax.value_and_grad(posterior.log_likelihood)(forms.POINT)
    return [float(total), float(gradient["mu"])]


def draws(index, folder):
    likelihood, nuts = build([]), le.NUTS(warmup=15)
    sample(likelihood, nuts, draws=5, output=folder)
    flow = le.FlowMC(warmup=15, training_steps=2, flow_layers=1)
    sample(likelihood, le.SMC(particles=256), draws=5, output=f"{folder}/smc")
    return [
        sample(likelihood, nuts, draws=10, output=folder),
        sample(likelihood, flow, draws=10),
        sample(likelihood, le.HMC(warmup=15), draws=10),
        sample(likelihood, le.SMC(particles=256), draws=10, output=f"{folder}/smc"),
    ]


def curvature(index, folder):
    """A hierarchy of so many coordinates that it starts from its curvature."""
    rows = le.Rows({"y": TABLES[0][:800], "group": np.arange(800) % 80})
    example, prior = {"tau": 1.0, "a": np.zeros(80)}, {"tau": Uniform(0.1, 2.0)}
    likelihood = le.Likelihood(lambda p, x: -((x["y"] - p["a"][x["group"]]) ** 2), rows, example)
    posterior = le.Posterior(likelihood, prior | {"a": lambda p: Normal(0.0, p["tau"])})
    result = le.sample(posterior, sampler=le.HMC(warmup=20), key=jax.random.key(0), draws=10)
    return result["posterior"]["tau"].values.tolist()


def from_numpyro(index, folder):
    def model(y):
        numpyro.sample("y", Normal(numpyro.sample("mu", Normal()) + y.mean()), obs=y)

    posterior = le.Posterior.from_numpyro(model, TABLES[0])
    options = {"sampler": le.NUTS(warmup=20), "chains": 1, "draws": 10, "progress": False}
    result = le.sample(posterior, key=jax.random.key(0), **options)
    return [
        result[x][name].values[0].tolist()
        for x, name in [("posterior", "mu"), ("sample_stats", "lp")]
    ]


def subsets(index, folder):
    """Lazy samples, with a run that is extended from its checkpoint."""
    surrogate._WORTH_A_SUBSET, reads = 0, []

    def read(event, start, stop):
        reads.append(stop - start)
        return SOURCES[event][start:stop]

    events = le.Events.lazy([3000] * 6, read, log_ref_prior=0.0)
    options = {"sampler": le.SMC(particles=256), "key": jax.random.key(0), "progress": False}
    posterior = many_samples(events, mesh=jax.sharding.Mesh(np.array(jax.devices()), "all"))
    to_place = sum(reads)
    first = le.sample(posterior, draws=100, **options)
    most_read = max(to_place, sum(reads) - to_place)  # The checksums take a second pass.
    le.sample(posterior, draws=100, output=f"{folder}/subsets", **options)
    longer = le.sample(posterior, draws=1500, output=f"{folder}/subsets", **options)
    names = "log_evidence", "log_evidence_error", "subset_calls"
    return [*(longer.attrs[name] for name in names), first.attrs["subset_calls"], most_read]


def unlike(index, folder):
    """In float32, where the second process rounds differently."""
    with jax.enable_x64(False):
        likelihood = build([])
        posterior = le.Posterior(likelihood, {"mu": Uniform(-2.0, 2.0), "sigma": Uniform(0.5, 3.0)})
        best = le.maximise(posterior, key=jax.random.key(0), starts=1)
        drawn = sample(likelihood, le.NUTS(warmup=20), chains=8, draws=50)
    return [drawn, float(best.params["mu"]), repr(likelihood)]


def loops(index, folder):
    """Left to itself, the second process would go round more often, and take the other branch."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "all")

    def counted(limit):
        total = jax.lax.while_loop(lambda x: x < limit, lambda x: leaders(mesh, x + 1), 0.0)
        return jax.lax.cond(limit < 4, lambda: leaders(mesh, total), lambda: -leaders(mesh, total))

    return float(jax.jit(in_lockstep(counted, mesh))(replicate(np.float64(3 + 2 * index), mesh)))


def faults(index, folder):
    def refusal(action):
        try:
            action()
        except (RuntimeError, ValueError) as error:
            return str(error)

    broken = [*TABLES[:-1], TABLES[-1] * np.nan]
    held = le.Events([[1.0, 2.0 + index]], log_ref_prior=0.0)
    return [
        refusal(lambda: le.Likelihood(gaussian, held, PARAMS)),
        refusal(lambda: le.Likelihood(gaussian, held, PARAMS, max_variance=1 + index)),
        refusal(lambda: build([], broken)),
        refusal(lambda: sample(build([]), "nuts", seed=index)),
    ]


def death(index, folder):
    likelihood = build([])
    for step in range(10**6):
        float(likelihood(PARAMS))
        if index == 1 and step == 3:
            os._exit(9)


if __name__ == "__main__":
    tasks, port, processes, index, devices, folder = sys.argv[1:]
    gc.disable()
    if "unlike" in tasks:
        os.sched_getaffinity = lambda _: set(range(4))
        os.environ["XLA_FLAGS"] += " --xla_cpu_max_isa=AVX" * int(index)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", int(devices))
    if processes != "1":
        address = f"127.0.0.1:{port}"
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        options |= {"heartbeat_timeout_seconds": 10, "shutdown_timeout_seconds": 10}
        jax.distributed.initialize(address, int(processes), int(index), **options)
    print(
        "RESULT",
        json.dumps({name: globals()[name](int(index), folder) for name in tasks.split(",")}),
        flush=True,
    )
