import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracle import PARAMS, gaussian, likelihood

import likelihood_engine as le

GOOD = {"m": [1.0, 2.0], "z": [0.1, 0.2]}


@pytest.mark.parametrize(
    ("table", "prior", "message"),
    [
        ({"m": [], "z": []}, 0.0, "'b' has no samples"),
        ({"m": [1.0]}, 0.0, "'b' lacks column 'z'"),
        (GOOD | {"q": [1, 2]}, 0.0, "'a' lacks column 'q'"),
        (GOOD | {"z": [0.1]}, 0.0, "'b' has columns of different lengths"),
        (GOOD | {"z": ["x", "y"]}, 0.0, "'b': column 'z' is not numeric"),
        (GOOD | {"z": [1j, 2]}, 0.0, "'b': column 'z' is not numeric"),
        (GOOD | {"z": [0.1, np.nan]}, 0.0, "'b': column 'z' is nan at sample 1"),
        (GOOD | {"z": [[1, 2], [3]]}, 0.0, "'b': column 'z' is ragged"),
        (GOOD | {"z": np.ones((2, 3))}, 0.0, "'b': one sample of column 'z' has shape"),
        (GOOD | {"z": np.ma.array([1, 2], mask=[0, 1])}, 0.0, "'b': column 'z' has masked"),
        (GOOD, [[0, 0], [0, -np.inf]], "'b': log_ref_prior is -inf at sample 1"),
        (GOOD, [[0, 0], [0]], "'b' has 2 samples, but its log_ref_prior has shape"),
        (GOOD, [[0, 0]], "2 events, but log_ref_prior has 1"),
        (GOOD, None, "'a' needs log_ref_prior"),
        (GOOD, lambda t: t["zz"], "asks for column 'zz'.*Did you mean 'z'"),
    ],
)
def test_bad_events(table, prior, message):
    with pytest.raises((ValueError, KeyError), match=message):
        le.Events({"a": GOOD, "b": table}, log_ref_prior=prior)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: le.Events([], log_ref_prior=0.0), "no events"),
        (lambda: le.Events([GOOD] * 2, log_ref_prior=0.0, names="aa"), "Name each"),
        (lambda: le.Events([GOOD] * 2, log_ref_prior=0.0, names=["a", "a"]), "Duplicate.*'a'"),
        (lambda: le.Events.from_padded([[[1, np.nan]]], log_ref_prior=0.0), "'0'.*nan at sample 0"),
        (lambda: le.Events.from_padded([[1.0], [np.nan]], log_ref_prior=0.0), "'1' has no samples"),
        (lambda: le.Events.lazy([3, 0], print, log_ref_prior=0.0), "'1' has a count of 0"),
        (lambda: le.Injections(GOOD, log_ref_prior=0.0, total=1), "total is 1, but 2"),
        (lambda: le.Injections(GOOD, log_ref_prior=0.0, total=9, time=0), "time is 0"),
        (lambda: likelihood([[1.0]], poisson=True), "Give a selection"),
        (lambda: likelihood([[1.0]], taper=True), "Give max_variance"),
        (lambda: likelihood([[1.0]], max_variance=np.nan), "max_variance is nan"),
        (
            lambda: likelihood([[1.0]], selection=lambda p: jnp.ones(2)),
            "selection function returns",
        ),
        (lambda: likelihood([[1.0]], memory_budget=10), "memory_budget is 10 B"),
        (lambda: le.stack([PARAMS, {"mu": 1.0}]), "set 1 lacks 'sigma'"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda p, s: jnp.ones(2) * s["m"], r"shape \(2,\).*one real scalar"),
        (lambda p, s: None, "returns a NoneType"),
        (lambda p, s: s["mm"], "column 'mm'.*Did you mean 'm'"),
        (lambda p, s: p["sigm"], "'sigm', which the example params lack.*'sigma'"),
        (lambda p, s: jnp.where(jnp.ones(2) * s["m"] > 0)[0].sum(), "shape fixed"),
        (lambda p, s: 1.0 if s["m"] > 0 else 0.0, "jnp.where"),
        (lambda p, s: p[["mu", "sigma"][s["m"].astype(int)]], "list lookup"),
    ],
)
def test_bad_models(model, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        likelihood([GOOD], model)


def test_injections_need_only_the_columns_in_use():
    found = le.Injections({"m": [1.0]}, log_ref_prior=0.0, total=4)
    likelihood([GOOD], lambda p, s: gaussian(p, s["m"]), selection=found)
    with pytest.raises(ValueError, match="injection set lacks column 'z'"):
        likelihood([GOOD], lambda p, s: gaussian(p, s["z"]), selection=found)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"mu": 1}, "lacks 'sigma'"),
        ({"mu": 1, "sigmaa": 1.0}, "unknown name 'sigmaa'"),
        ({"mu": 1, "sigma": np.ones(3)}, "'sigma' has shape.*vmap"),
        ({"mu": 1.5, "sigma": 1.0}, "'mu' is an integer in the example"),
        ([PARAMS], "use stack and vmap"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        likelihood([[1.0]], lambda p, x: p["sigma"] * x, {"mu": 1, "sigma": 1.0})(params)


def test_values_that_float32_cannot_hold():
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"'1'.*float32 cannot hold"):
        likelihood([[1.0], [1e300]])


def test_every_kind_of_table():
    frame = pd.DataFrame(GOOD)
    events = le.Events([GOOD, frame, frame.to_records(index=False)], log_ref_prior=lambda t: t["z"])
    built = le.Likelihood(lambda a, s: a * s["m"], events, 1.0)
    assert built(1.0) == pytest.approx(3 * np.log((np.exp(0.9) + np.exp(1.8)) / 2))
