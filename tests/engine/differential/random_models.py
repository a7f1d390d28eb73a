"""Seeded random models against plain JAX: ``python random_models.py FIRST STOP`` runs many.

Parameters, data and constants are mostly small round numbers, so that ties, zeros and poles are
hit exactly and often. Each sample's value and gradient are compared, and then the whole event's.
"""

import collections
import contextlib
import random
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy import special, stats
from scipy.special import logsumexp, softmax

import likelihood_engine as le

SAMPLES, POINTS = 16, 3
ROUND = [0.0, 0.5, 1.0, 1.0, 2.0, 3.0, 7.0, 10.0, -1.0, -2.0, 0.1]
GRID = np.array([-2.0, 0.0, 0.5, 1.0, 3.0, 7.0])
KERNELS = ["auto", "portable", "auto", "fallback"]


@jax.custom_jvp
def own_rule(x):
    return jnp.log(1 + x * x)


own_rule.defjvp(lambda x, tangent: (own_rule(*x), 3 * x[0] * tangent[0]))


def index(x, dtype):
    return jnp.floor(x).astype(dtype)


def looked_up(table, position):
    """Clipped here, since JAX drops the gradient of an index that it has to clamp."""
    return table[jnp.clip(position, 0, len(table) - 1)]


# Each takes ``m``, the Model, for its parameters and samples, and then its operands.
LIBRARY = {
    "exp": lambda m, x: jnp.exp(x),
    "expm1": lambda m, x: jnp.expm1(x),
    "log": lambda m, x: jnp.log(x),
    "log of abs": lambda m, x: jnp.log(jnp.abs(x)),
    "log1p": lambda m, x: jnp.log1p(x),
    "log10": lambda m, x: jnp.log10(jnp.abs(x)),
    "sin": lambda m, x: jnp.sin(x),
    "cos": lambda m, x: jnp.cos(x),
    "tanh": lambda m, x: jnp.tanh(x),
    "erf": lambda m, x: special.erf(x),
    "erfc": lambda m, x: special.erfc(x),
    "sigmoid": lambda m, x: jax.nn.sigmoid(x),
    "softplus": lambda m, x: jax.nn.softplus(x),
    "log_ndtr": lambda m, x: special.log_ndtr(x),
    "own_rule": lambda m, x: own_rule(x),
    "pow": lambda m, x, y: x**y,
    "pow of abs": lambda m, x, y: jnp.abs(x) ** y,
    "logaddexp": lambda m, x, y: jnp.logaddexp(x, y),
    "xlogy": lambda m, x, y: special.xlogy(x, y),
    "xlog1py": lambda m, x, y: special.xlog1py(x, y),
    "normal": lambda m, x, y, z: stats.norm.logpdf(x, y, 0.5 + z * z),
    "logsumexp": lambda m, x, y: special.logsumexp(m.p["v"] * x + y * m.s["w"]),
    "mapped logaddexp": lambda m, x, y: jax.vmap(jnp.logaddexp)(
        x * jnp.arange(9.0).reshape(3, 3), y * m.p["v"]
    ).sum(),
    "log of a table": lambda m, x: looked_up(jnp.log(jnp.abs(m.p["table"])), index(x, jnp.int32)),
    # These add several products, in an order that is not defined.
    "inner": lambda m, x: jnp.sum(m.p["v"] * (m.s["w"] - x)),
    "interp": lambda m, x: jnp.interp(x, GRID, m.p["table"]),
    "mapped interp": lambda m, x: jax.vmap(lambda w: jnp.interp(x, GRID, w * GRID))(m.p["v"]).sum(),
}
ARITHMETIC = {
    **{f"add {i}": lambda m, x, y: x + y for i in range(3)},
    **{f"sub {i}": lambda m, x, y: x - y for i in range(4)},
    **{f"mul {i}": lambda m, x, y: x * y for i in range(4)},
    **{f"div {i}": lambda m, x, y: x / y for i in range(4)},
    "neg": lambda m, x: -x,
    "square": lambda m, x: x**2,
    "cube": lambda m, x: x**3,
    "sqrt": lambda m, x: jnp.sqrt(jnp.abs(x)),
    "floor": lambda m, x: jnp.floor(x),
    "sign": lambda m, x: jnp.sign(x),
    "relu": lambda m, x: jax.nn.relu(x),
    "stop": lambda m, x: lax.stop_gradient(x),
    "nan_to_num": lambda m, x: jnp.nan_to_num(x, posinf=5.0, neginf=-5.0),
    "max": lambda m, x, y: jnp.maximum(x, y),
    "min": lambda m, x, y: jnp.minimum(x, y),
    "clip": lambda m, x, y: jnp.clip(x, y, 3.0),
    "where less": lambda m, x, y, z: jnp.where(x <= y, z, -1.0),
    "where equal": lambda m, x, y, z: jnp.where(x == y, 2.0, z),
    "where flag": lambda m, x, y: jnp.where(m.s["flag"], x, y),
    "uniform": lambda m, x, y: jnp.where((x >= 0) & (x <= y), 0.0, -jnp.inf),
    "largest": lambda m, x: jnp.max(m.s["w"] * x),
    "by kind": lambda m, x: x * m.p["table"][m.s["kind"]],
    "int8 index": lambda m, x: looked_up(m.p["table"], index(x, jnp.int8)),
    "uint8 index": lambda m, x: looked_up(m.p["table"], index(x, jnp.uint8)),
    "take": lambda m, x: jnp.take(m.p["table"], index(x, jnp.int16), fill_value=0.5),
    "digitize": lambda m, x: looked_up(m.p["table"], jnp.digitize(x, GRID)),
    "int8 sum": lambda m, x: ((index(x, jnp.int8) * 50 + m.p["n"].astype(jnp.int8)) / 64).astype(
        float
    ),
}
OPERATIONS = LIBRARY | ARITHMETIC
WRAPPERS = {
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
    "vmap": lambda f: lambda *x: jax.vmap(f)(*(jnp.stack([y, y]) for y in x))[1],
    "cond": lambda f: lambda *x: lax.cond(x[0] != 3, f, lambda *x: x[0], *x),
}


class Model:
    """A sum of a few random expressions. ``noise`` moves chosen results by their last bits."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.made = []
        self.terms = [self.expression(3) for _ in range(self.random.randint(1, 3))]

    def expression(self, depth):
        choice, chance = self.random.choice, self.random.random()
        if self.made and chance < 0.1:
            return choice(self.made)
        if depth == 0 or chance < 0.25:
            return choice(["a", "b", "x", "y", "a", "x", choice(ROUND)])
        name = choice(list(LIBRARY if self.random.random() < 0.35 else ARITHMETIC))
        operands = [
            self.expression(depth - 1) for _ in range(OPERATIONS[name].__code__.co_argcount - 1)
        ]
        wrapper = choice([None] * 30 + ["checkpoint", "jit", "vmap"] * 2 + ["cond"])
        self.made.append((name, wrapper, *operands))
        return self.made[-1]

    def __call__(self, p, s, noise=None):
        self.p, self.s = p, s

        def value(node):
            if not isinstance(node, tuple):
                return (p | s)[node] if isinstance(node, str) else jnp.asarray(node, float)
            name, wrapper, *operands = node
            function = lambda *x: OPERATIONS[name](self, *x)  # noqa: E731
            result = WRAPPERS.get(wrapper, lambda f: f)(function)(*map(value, operands))
            return noise(name, result) if noise else result

        total = sum(map(value, self.terms))
        del self.p, self.s
        return total


def inputs(seed, dtype):
    generator = np.random.default_rng(seed)

    def numbers(*shape):
        is_round = generator.uniform(size=shape) < 0.6
        drawn = np.where(is_round, generator.choice(ROUND, shape), generator.normal(1, 1.5, shape))
        return drawn.astype(dtype)

    table = {"x": numbers(SAMPLES), "y": numbers(SAMPLES), "w": numbers(SAMPLES, 3)}
    table |= {"kind": generator.integers(0, 6, SAMPLES), "flag": numbers(SAMPLES) > 1}
    shapes = {"a": (), "b": (), "v": (3,), "table": (6,)}
    points = {name: numbers(POINTS, *shape) for name, shape in shapes.items()}
    return table | {"row": np.arange(SAMPLES)}, points


def with_gradient(function):
    """``(params, ...) -> [value, *gradient]``."""

    def both(params, *rest):
        value, gradient = jax.value_and_grad(function)(params, *rest)
        return jnp.append(value, ravel_pytree(gradient)[0])

    return both


def of_engine(model, table, points, kernel, devices, is_never_nan):
    """For each point: each sample's results, by giving the others no weight, then the event's."""

    def masked(p, s):
        # Adding the mask leaves the model's sum outermost, but would not hide a NaN.
        is_live = (p["only"] == s["row"]) | (p["only"] == SAMPLES)
        if is_never_nan:
            return model(p, s) + jnp.where(is_live, 0, -jnp.inf)
        return jnp.where(is_live, model(p, s), -jnp.inf)

    example = {name: x[0] for name, x in points.items()} | {"n": 77, "only": 0}
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "data")
    no_loop = mock.patch("likelihood_engine._engine.kernels.machine_for", lambda *_: None)
    with no_loop if kernel == "fallback" else contextlib.nullcontext():
        events = le.Events([table], log_ref_prior=0.0)
        options = {"mesh": mesh, "kernel": kernel.replace("fallback", "auto")}
        built = le.Likelihood(masked, events, example, **options)
    both = with_gradient(
        lambda p, only: built(p | {"n": 77, "only": only}) + np.log(SAMPLES).item()
    )
    mapped = jax.jit(jax.vmap(jax.vmap(both, (None, 0)), (0, None)))
    return np.asarray(mapped(points, np.arange(SAMPLES + 1))), built.kernel


def differs(ours, plain, slack=0.0):
    """By entry. No gradient counts where JAX's own, or the value, is not finite."""
    tolerance = 1e-9 if ours.dtype == np.float64 else 3e-4
    plain = np.array(plain)
    plain[..., 0] = np.where(plain[..., 0] == np.inf, np.nan, plain[..., 0])
    scale = np.abs(plain)
    scale[..., 1:] = np.nan_to_num(scale[..., 1:], posinf=0).max(axis=-1, keepdims=True)
    close = (np.abs(ours - plain) <= tolerance * (1 + scale) + slack) & np.isfinite(plain)
    wrong = ~(close | (ours == plain) | (np.isnan(ours) & np.isnan(plain)))
    wrong[..., 1:] &= np.isfinite(plain).all(axis=-1, keepdims=True)
    return wrong


def explain(model, params, sample, ours):
    """Why one sample's results differ from those of ``jit``, or None if nothing excuses it."""

    def eager(noise=None):
        return np.asarray(
            with_gradient(lambda p: model(p | {"n": jnp.asarray(77)}, sample, noise))(params)
        )

    plain = eager()
    if not differs(ours, plain).any():
        return "jit rounds otherwise than eager JAX, and the engine as eager JAX"
    generator, eps = np.random.default_rng(0), np.finfo(ours.dtype).eps.item()

    def moved(names):
        def noise(name, x):
            return (
                x * (1 + eps * generator.choice([-2, -1, 0, 1, 2]).item()) if name in names else x
            )

        return np.array([eager(noise) for _ in range(16)])

    def within(others):
        spread = np.nan_to_num(np.abs(others - plain), nan=np.inf, posinf=np.inf).max(axis=0)
        return (
            not differs(ours, plain, 4 * spread).any()
            or not differs(np.broadcast_to(ours, others.shape), others).any(axis=1).all()
        )

    if within(moved(LIBRARY)):
        return "the last bit of a library function moves JAX's own result as much"
    if not differs(ours, plain)[0] and within(moved(OPERATIONS)):
        return "the values agree, and the gradient is a difference of far larger terms"
    return None


def compare(seed):
    """A count of the outcomes for one model, and a description of each that has no excuse."""
    kernel, x64, model = KERNELS[seed % 4], seed % 8 < 4, Model(seed)
    outcomes, faults = collections.Counter(), []
    with jax.enable_x64(x64), np.errstate(all="ignore"), jax.numpy_dtype_promotion("standard"):
        table, points = inputs(seed, np.float64 if x64 else np.float32)
        one = with_gradient(lambda p, s: model(p | {"n": jnp.asarray(77)}, s))
        plain = np.array(jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(points, table))
        devices, is_never_nan = 1 + (seed % 5 == 0), (plain[..., 0] < np.inf).all()
        ours, taken = of_engine(model, table, points, kernel, devices, is_never_nan)
        outcomes[f"models on the {taken} kernel"] += 1
        outcomes["samples"] += POINTS * SAMPLES
        outcomes["samples with a finite gradient"] += int(np.isfinite(plain).all(axis=-1).sum())
        for point, row in np.argwhere(differs(ours[:, :-1], plain).any(axis=-1)):
            params = {name: jnp.asarray(x[point]) for name, x in points.items()}
            sample = {name: jnp.asarray(x[row]) for name, x in table.items()}
            outcomes[why := explain(model, params, sample, ours[point, row])] += 1
            if why is None:
                faults.append(
                    (seed, model.terms, params, sample, ours[point, row], plain[point, row])
                )
                break
        for each, whole in zip(ours[:, :-1].astype(float), ours[:, -1]):
            weights = softmax(each[:, 0])
            gradient = weights[weights > 0] @ each[weights > 0, 1:]
            slack = np.append(0, 3e-4 * (weights[weights > 0] @ np.abs(each[weights > 0, 1:])))
            expected = np.append(logsumexp(each[:, 0]), gradient)
            # Where the log weights are huge, their rounding decides which sample leads.
            if np.abs(whole[0]) < 1e3 and differs(whole, expected, slack * (not x64)).any():
                faults.append((seed, model.terms, "the whole event", whole, expected))
    return outcomes, faults


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    totals = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        outcomes, faults = compare(seed)
        totals += outcomes
        for fault in faults:
            print("UNEXPLAINED", *fault, sep="\n  ", flush=True)
        if seed % 50 == 49:
            jax.clear_caches()
            print(seed, dict(totals), flush=True)
    print(dict(totals))
