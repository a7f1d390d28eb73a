import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.cosmology import Planck15
from oracle import assert_close, likelihood
from scipy import integrate, special, stats

import likelihood_engine as le
from likelihood_engine import gw


def integral(log_density, edges, nodes=60):
    """Gauss-Legendre on panels that crowd towards every edge."""
    edges = np.sort(edges)
    crowded = special.expit(np.linspace(-14, 14, 57))
    panels = np.append(edges[:-1, None] + np.diff(edges)[:, None] * np.r_[0, crowded], edges[-1])
    x, w = np.polynomial.legendre.leggauss(nodes)
    half = np.diff(panels)[:, None] / 2
    return np.sum(half * w * np.exp(log_density(panels[:-1, None] + half * (x + 1))))


def points(seed, count=4, **ranges):
    """Random points of a box, and random corners of it."""
    random = np.random.default_rng(seed)
    low, high = np.array(list(ranges.values()), float).T
    unit = np.concatenate(
        [random.uniform(size=(count, len(low))), random.integers(0, 2, (2 * count, len(low)))]
    )
    return [dict(zip(ranges, low + u * (high - low))) for u in unit]


@functools.partial(jax.jit, static_argnums=0)
def on_grid(part, x, params):
    return jnp.vectorize(lambda one: part(one, params))(x)


KNOTS = [0.0, 0.5, 2.0, 2.2, 5.0]
PARTS = {
    "power law": (lambda x, p: gw.power_law(x, p["a"], 2.0, 90.0), {"a": (-12, -1)}, [2, 90]),
    "broken": (
        lambda x, p: gw.broken_power_law(x, p["a"], p["b"], 30.0, 3.0, 300.0),
        {"a": (-12, 4), "b": (-12, 4)},
        [3, 30, 300],
    ),
    "normal": (
        lambda x, p: gw.effective_spin(x, p["m"], p["s"]),
        {"m": (-1, 3), "s": (0.02, 4)},
        [-1, 1],
    ),
    "beta": (
        lambda x, p: gw.beta(x, p["m"], p["v"]),
        {"m": (0.25, 0.75), "v": (0.005, 0.035)},
        [0, 1],
    ),
    "redshift": (lambda x, p: gw.redshift_power_law(x, p["k"], 2.3), {"k": (-10, 10)}, [0, 2.3]),
    "madau": (
        lambda x, p: gw.madau_dickinson(x, p["g"], p["k"], p["z"], 10.0),
        {"g": (-2, 8), "k": (0, 12), "z": (0.5, 4)},
        [0, 2, 10],
    ),
    "spline": (
        lambda x, p: gw.spline(x, KNOTS, jnp.array([p["a"], 0, p["b"], 1, -2])),
        {"a": (-5, 5), "b": (-5, 5)},
        KNOTS,
    ),
}


@pytest.mark.parametrize("name", PARTS)
def test_parts_integrate_to_one_and_vanish_outside(name):
    part, ranges, edges = PARTS[name]
    for params in points(0, **ranges):
        assert_close(integral(lambda x, p=params: on_grid(part, x, p), edges), 1, 1e-7)
    assert np.isneginf(on_grid(part, np.array([edges[0] - 2.0, edges[-1] + 0.1]), params)).all()


def test_tilts_integrate_to_one():
    x, w = np.polynomial.legendre.leggauss(100)
    for p in points(1, aligned=(0, 1), mean=(-1, 1), width=(0.1, 4)):
        assert_close(w @ np.exp(gw.tilts(*np.meshgrid(x, x), **p)) @ w, 1)


def conditional(q, p):
    return gw.mass_ratio(q, p["m1"], p["beta"], p["low"], p["width"])


def test_mass_ratio_integrates_to_one_down_to_the_foot_of_the_taper():
    near = [{"m1": m1, "beta": 1.1, "low": 5.0, "width": 5.0} for m1 in (5.001, 5.01, 5.1, 5.5)]
    box = points(2, m1=(10.2, 100), beta=(-2, 7), low=(2, 10), width=(0, 10))
    for p in [
        *near,
        *box,
        near[3] | {"m1": 30.0, "beta": -1.0},
        near[3] | {"low": 2.0, "beta": 7.0},
    ]:
        edges = np.clip([p["low"], p["low"] + p["width"], np.inf], 0, p["m1"]) / p["m1"]
        assert_close(integral(lambda q, p=p: on_grid(conditional, q, p), edges), 1, 2e-4)
    assert np.isneginf(conditional(0.9, near[0] | {"m1": 4.0}))


def primary_3(m1, p):
    return gw.power_law_peak(p, {"mass_1_source": m1, "mass_ratio": 1.0}) - gw.mass_ratio(
        1.0, m1, p["beta"], p["mmin"], p["delta_m"]
    )


def primary_4(m1, p):
    joint = gw.broken_power_law_two_peaks(p, {"mass_1_source": m1, "mass_ratio": 1.0})
    return joint - gw.mass_ratio(1.0, m1, p["beta"], p["mlow_2"], p["delta_m_2"])


def test_primary_masses_integrate_to_one():
    ranges = {"alpha": (-4, 12), "mmin": (2, 10), "mmax": (30, 100), "lam": (0, 1), "mpp": (20, 50)}
    for p in points(3, **ranges, sigpp=(1, 10), delta_m=(0, 10), beta=(1, 1)):
        edges = [p["mmin"] + 1e-6, p["mmin"] + p["delta_m"] + 1e-6, p["mpp"], p["mmax"], 100]
        assert_close(integral(lambda m, p=p: on_grid(primary_3, m, p), edges), 1, 2e-5)
    ranges = {
        "alpha_1": (-4, 12),
        "alpha_2": (-4, 12),
        "break_mass": (20, 50),
        "mpp_1": (5, 20),
        "mpp_2": (25, 60),
    }
    ranges |= {
        "sigpp_1": (0.2, 10),
        "sigpp_2": (0.2, 10),
        "lam_0": (0, 0.5),
        "lam_1": (0, 0.5),
        "mlow_1": (3, 10),
    }
    for p in points(4, **ranges, delta_m_1=(0, 10), mlow_2=(2, 2), delta_m_2=(1, 1), beta=(1, 1)):
        inner = [
            p["mlow_1"],
            p["mlow_1"] + p["delta_m_1"],
            p["break_mass"],
            p["mpp_1"],
            p["mpp_2"],
            300,
        ]
        assert_close(
            integral(lambda m, p=p: on_grid(primary_4, m, p), np.maximum(inner, p["mlow_1"])),
            1,
            2e-5,
        )


def test_known_values_and_gradients():
    def mixed(f):
        return gw.mixture([np.log(0.2), np.log(0.5)], [f, 1 - f])

    def three(f):
        return gw.mixture([np.log(0.2), np.log(0.5), -np.inf], [f, 1 - f, 0.0])

    assert_close(
        [jax.value_and_grad(m)(0.0) for m in (mixed, three)], [(-0.693147, -0.6)] * 2, 1e-6
    )
    assert_close(
        jax.value_and_grad(lambda a: gw.power_law(2.0, a, 1.0, 10.0))(-1.0),
        (-1.527180, -0.458145),
        1e-6,
    )
    tail = jax.value_and_grad(lambda mean: gw.truncated_normal(0.9, mean, 0.1, 0.0, 1.0))(5.0)
    assert_close(tail, (stats.truncnorm.logpdf(0.9, -50, -40, 5, 0.1), -9.7503), 1e-5)
    assert_close(tail[0], -34.507911, 1e-7)
    assert_close(gw.mixture([0.0, -2000.0], [0.0, 1.0]), -2000)


def test_volume_matches_astropy_and_sets_the_poisson_count():
    def shell(z):
        return 4 * np.pi * Planck15.differential_comoving_volume(z).value / 1e9 * (1 + z) ** 1.7

    volume = integrate.quad(shell, 0, 2.3)[0]
    assert_close(gw.power_law_volume(2.7, 2.3), volume, 1e-7)
    grid = (np.arange(4000) + 0.5) * 2.3 / 4000
    found = le.Injections(grid, log_ref_prior=-np.log(2.3), total=4000, time=2.0)
    built = likelihood(
        [[0.5]],
        lambda r, z: jnp.log(r) + gw.redshift_power_law(z, 2.7, 2.3),
        3.0,
        selection=found,
        poisson=True,
    )
    assert_close(built(3.0), np.log(3 * shell(0.5) / volume) - 6, 1e-6)
