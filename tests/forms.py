"""Every form of the likelihood in plain float64 NumPy, and ragged data to try them on."""

import functools

import jax.numpy as jnp
import numpy as np
from oracle import ragged
from scipy.special import expit, logsumexp

import likelihood_engine as le

COUNTS = [3, 700, 1, 38, 260, 17, 2, 90]
"""On three devices and more, the long events span several."""
X = ragged(COUNTS, seed=2)
RANDOM = np.random.default_rng(3)
LOG_U = [np.where(np.arange(n) % 5 == 1, -np.inf, RANDOM.normal(40, 1, n)) for n in COUNTS]
PRIORS = [RANDOM.normal(0, 0.2, n) for n in COUNTS]
DATA = {
    "shift": RANDOM.normal(0, 0.5, 8),
    "noise": RANDOM.uniform(0.1, 2, 8),
    "own": np.arange(8) % 3,
}
FOUND = {
    "x": RANDOM.normal(0, 2, 300),
    "shift": RANDOM.normal(0, 0.5, 300),
    "own": np.arange(300) % 3,
}
POINT = {"mu": 0.3, "sigma": 0.8, "share": 0.7, "offsets": np.array([0.1, -0.2, 0.3])}
TOTAL, TIME = 900, 2.5


def model(p, s, xp=np):
    centre = p["mu"] + p["offsets"][s.get("own", 0)] + p["share"] * s.get("shift", 0.0)
    return -0.5 * ((s["x"] - centre) / p["sigma"]) ** 2 - xp.log(p["sigma"])


def term(p, log_z, event, xp=np):
    return xp.logaddexp(xp.log(p["share"]) + log_z, xp.log((1 - p["share"]) * event["noise"]))


def events(weighted=False, with_data=False, exact=False):
    options = {
        "log_weights": LOG_U if weighted else None,
        "event_data": DATA if with_data else None,
    }
    return le.Events([{"x": x} for x in X], log_ref_prior=PRIORS, exact=exact, **options)


def injections():
    return le.Injections(FOUND, log_ref_prior=0.0, total=TOTAL, time=TIME)


def build(
    weighted=False, with_data=False, exact=False, with_term=False, form=None, limit=None, **options
):
    return le.Likelihood(
        functools.partial(model, xp=jnp),
        events(weighted, with_data, exact),
        POINT,
        selection=injections() if form else None,
        poisson=form == "poisson",
        max_variance=limit,
        taper=limit is not None,
        event_term=functools.partial(term, xp=jnp) if with_term else None,
        **options,
    )


def expected(
    p, weighted=False, with_data=False, exact=False, with_term=False, form=None, limit=np.inf
):
    """The log likelihood, its variance, and each event's term and variance."""
    log_z, v = np.zeros((2, len(X)))
    for i, x in enumerate(X):
        own = {name: values[i] for name, values in DATA.items()} if with_data else {}
        w = np.exp(model(p, {"x": x} | own) - PRIORS[i])
        u = np.exp(LOG_U[i] - 40) if weighted else np.ones(len(x))
        z = u @ w / u.sum()
        log_z[i], v[i] = np.log(z), 0 if exact else u**2 @ (w / z - 1) ** 2 / u.sum() ** 2
    logs = model(p, FOUND if with_data else {"x": FOUND["x"]})
    log_xi = logsumexp(logs) - np.log(TOTAL)
    v_xi = np.exp(logsumexp(2 * logs) - 2 * logsumexp(logs)) - 1 / TOTAL
    given = log_z - log_xi * (form == "marginalised")
    terms, slopes = given, np.ones(len(X))
    if with_term:
        terms = term(p, given, DATA)
        slopes = expit(np.log(p["share"] / (1 - p["share"]) / DATA["noise"]) + given)
    count = {None: 0, "marginalised": slopes.sum(), "poisson": TIME * np.exp(log_xi)}[form]
    variance = slopes**2 @ v + count**2 * v_xi
    value = terms.sum() - count * (form == "poisson") - 100 * max(variance - limit, 0) ** 2
    return value, variance, terms, slopes**2 * v


ALL = {"weighted": True, "with_data": True, "with_term": True}
