"""Samples that JAX would misread in silence: rounded to float32, or an index past the end."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import Uniform
from oracle import assert_close

import likelihood_engine as le

RANDOM = np.random.default_rng(0)
ORBITS, NOISE = np.arange(200), RANDOM.normal(0, 0.002, 200)
SECONDS = {"t": 1.2e9 + np.array([1.0, 2, 3])}
NEW_PROGRAM = """
import jax, numpy as np
import likelihood_engine as le
rows = le.Rows({"t": 1.2e9 + np.array([1.0, 2, 3])})
built = le.Likelihood(lambda a, row: -0.5 * (row["t"] - 1.2e9 - a) ** 2, rows, 0.0)
print(*jax.jit(jax.value_and_grad(built))(0.0), built)
"""


@pytest.mark.slow
def test_a_program_that_chooses_no_precision_gets_float64():
    def program(**variables):
        inherited = {n: x for n, x in os.environ.items() if n != "JAX_ENABLE_X64"}
        command = [sys.executable, "-c", NEW_PROGRAM]
        return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)

    printed = program().stdout
    assert printed.startswith("-7.0 6.0") and "precision: float64" in printed
    assert "float32 has too few digits for column 't'" in program(JAX_ENABLE_X64="0").stderr


def transit(p, row):
    return norm.logpdf(row["t"], 2459000 + 3.52474 * row["n"] + p["offset"], p["scatter"])


TRANSITS = {"n": ORBITS, "t": 2459000.3 + 3.52474 * ORBITS + NOISE}


@pytest.mark.parametrize(
    ("model", "samples", "example"),
    [
        (lambda a, s: -0.5 * (s["t"] - 1.2e9 - a) ** 2, le.Rows(SECONDS), 0.0),
        (lambda a, s: -0.5 * (s["t"] - a) ** 2, le.Rows({"t": 2459000.3 + NOISE}), 0.0),
        (lambda a, s: -0.5 * (s["t"] - 1.2e9 - a) ** 2, le.Rows({"t": [1200000001]}), 0.0),
        (transit, le.Rows(TRANSITS), {"offset": 0.5, "scatter": 0.1}),
        (
            lambda a, s: -0.5 * (s["t"] - 1.2e9 - a * s["x"]) ** 2,
            le.Events([{"x": [1.0, 2.0]}] * 3, log_ref_prior=0.0, event_data=SECONDS),
            0.0,
        ),
    ],
    ids=["seconds", "a far example", "integers", "an ephemeris", "event data"],
)
def test_float32_is_refused_where_rounding_matters(model, samples, example):
    with jax.enable_x64(False), pytest.raises(ValueError, match="too few digits for column 't'"):
        le.Likelihood(model, samples, example)


def test_rounding_that_matters_only_in_the_posterior_is_refused_there():
    with jax.enable_x64(False):
        built = le.Likelihood(transit, le.Rows(TRANSITS), {"offset": 0.0, "scatter": 100.0})
        posterior = le.Posterior(built, {"offset": Uniform(0, 1), "scatter": Uniform(1e-4, 0.5)})
        with pytest.raises(ValueError, match="too few digits for column 't'"):
            le.sample(posterior, key=jax.random.key(0), sampler=le.NUTS(warmup=20), draws=2)


@pytest.mark.parametrize(
    ("model", "values"),
    [
        (lambda a, x, xp: -0.5 * (x - a) ** 2, RANDOM.normal(3e3, 100, 500)),
        (lambda a, x, xp: -0.5 * (x / 1e9 - a) ** 2, SECONDS["t"]),
        (lambda a, x, xp: xp.where(x <= 0.1, a, 5.0), np.array([0.1, 0.1, 0.3])),
    ],
    ids=["a far example", "a column that hardly counts", "values on a step"],
)
def test_float32_stays_where_rounding_is_harmless(model, values):
    with jax.enable_x64(False):
        built = le.Likelihood(lambda a, x: model(a, x, jnp), le.Rows(values), 0.5)
        assert "precision: float32" in repr(built)
        assert_close(built(0.5), model(0.5, values, np).sum(), 1e-5)


Y, A = np.array([1.0, 2, 3]), np.array([1.0, 2, 3])


def of_groups(mean, g=(1, 2, 3), example=(0.0, 0, 0)):
    def model(a, row):
        return -0.5 * (row["y"] - mean(a, row["g"])) ** 2

    return le.Likelihood(model, le.Rows({"g": np.array(g), "y": Y}), np.array(example))


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, g: a[g],
        lambda a, g: a[jnp.stack([g, 0])].sum(),
        lambda a, g: jnp.take(a, g),
        lambda a, g: jnp.stack([a, 2 * a])[1, g],
        lambda a, g: jax.vmap(lambda b: b[g])(jnp.stack([a, a])).sum(),
        lambda a, g: a[jnp.array([2, 0, 1])[g]],
        lambda a, g: jnp.where(g < 9, a[g], 0),
        lambda a, g: jax.lax.fori_loop(0, 100, lambda _, total: total + a[g] / 100, 0.0),
        lambda a, g: jax.lax.cond(g > 1, lambda: a[g], lambda: a[0]),
    ],
)
def test_an_index_past_the_end_is_refused(mean):
    with pytest.raises(ValueError, match=r"rows, row 2: column 'g' is 3, .* array of length 3"):
        of_groups(mean)


def test_other_columns_that_index_past_the_end():
    with pytest.raises(ValueError, match="row 1: column 'g' is -4"):
        of_groups(lambda a, g: a[g], g=(0, -4, -1))
    with pytest.raises(ValueError, match=r"row 2: column 'g' is 3\.0"):
        of_groups(lambda a, g: a[g.astype(int)], g=(1.0, 2.0, 3.0))
    tables = {"a": {"x": [1.0], "g": [0]}, "b": {"x": [1.0, 2.0], "g": [0, 1]}}
    events = le.Events(tables, log_ref_prior=0.0, event_data={"own": [1, 3]})
    found = le.Injections({"x": [1.0, 2.0], "g": [0, 7]}, log_ref_prior=0.0, total=9)

    def model(a, s):
        return a[s["g"]] * s["x"]

    for message, function, options in [
        ("Event 'b', sample 0: column 'own' is 3", lambda a, s: a[s["own"]] * s["x"], {}),
        ("injection set, sample 1: column 'g' is 7", model, {"selection": found}),
        ("Event 'b': column 'own' is 3", model, {"event_term": lambda a, z, e: z + a[e["own"]]}),
    ]:
        with pytest.raises(ValueError, match=message):
            le.Likelihood(function, events, A, **options)


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda a, g: a[g - 1], [1, 2, 3]),
        (lambda a, g: a[jnp.clip(g, 0, 2)], [2, 3, 3]),
        (lambda a, g: a.at[g].get(mode="clip"), [2, 3, 3]),
        (lambda a, g: jnp.take(a, g, mode="clip"), [2, 3, 3]),
        (lambda a, g: a.at[g].get(mode="fill", fill_value=7.0), [2, 3, 7]),
        (lambda a, g: jnp.where(g < 3, a[g], 0), [2, 3, 0]),
        (lambda a, g: jnp.sqrt(a[g]) ** 2 * (g < 3), [2, 3, 0]),
        (lambda a, g: jax.lax.cond(g < 3, lambda: a[g], lambda: a[0]), [2, 3, 1]),
    ],
)
def test_a_model_that_clips_or_masks_its_index_works(mean, expected):
    assert_close(of_groups(mean)(A), -0.5 * np.sum((Y - expected) ** 2))


def test_a_support_masks_an_index_too():
    def model(a, s):
        return a[s["g"]] + jnp.where(s["g"] < 3, 0, -jnp.inf)

    built = le.Likelihood(model, le.Events([{"g": [0, 3]}], log_ref_prior=0.0), np.zeros(3))
    assert_close(built(A), 1 - np.log(2))
