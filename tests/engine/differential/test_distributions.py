"""Every distribution's log density, with arguments that depend on a sample and on a parameter.

At least nine in ten must take the compiled loop, and the manual must list the others.
"""

import inspect
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpyro import distributions as dist
from numpyro.distributions import constraints

import likelihood_engine as le
from likelihood_engine._data.catalogue import Kind
from likelihood_engine._data.params import Structure
from likelihood_engine._engine import trace_model
from likelihood_engine._engine.llvm import ir, kernel
from likelihood_engine._engine.llvm.targets.cpu import Cpu
from likelihood_engine._engine.reduce.one_sweep import OneSweep
from likelihood_engine._engine.trace.staging import stage

X = np.array([0.3, 0.55, 0.9])
THREE, RING = np.array([0.5, 0.2, 0.9]), np.ones((3, 3)) - np.eye(3)


@pytest.fixture(autouse=True)
def no_implicit_promotion():
    """These libraries rely on it."""


def covariance(t):
    return t * np.outer(THREE, THREE) + np.eye(3)


def within(region, t):
    """A point of one of NumPyro's constraints that moves with ``t``, which is between 0 and 1."""
    if region.is_discrete:
        return 3
    shape = (3,) * region.event_dim
    transform = dist.biject_to(region)
    return transform(t * np.resize(THREE, transform.inverse_shape(shape)))


def normal(t):
    return dist.Normal(t, 1 + t)


def mixing(t):
    return dist.Categorical(logits=t * THREE)


BY_HAND = {
    "CAR": lambda t: dist.CAR(t * THREE, t / 2, 1 + t, RING),
    "Delta": lambda t: dist.Delta(0.0, t),
    "DiscreteUniform": lambda t: dist.DiscreteUniform(0, 3 + (t > 0.4)),
    "DoublyTruncatedPowerLaw": lambda t: dist.DoublyTruncatedPowerLaw(-t, t / 9, 9 + t),
    "EulerMaruyama": lambda t: dist.EulerMaruyama(
        jnp.arange(3.0), lambda x, _: (t * x, t), normal(t)
    ),
    "ExpandedDistribution": lambda t: normal(t).expand([2]),
    "FoldedDistribution": lambda t: dist.FoldedDistribution(normal(t)),
    "GaussianCopula": lambda t: dist.GaussianCopula(normal(t), within(constraints.corr_matrix, t)),
    "GaussianStateSpace": lambda t: dist.GaussianStateSpace(2, t * RING, covariance(t)),
    "ImproperUniform": lambda t: dist.ImproperUniform(constraints.real, (), ()),
    "Independent": lambda t: normal(t * THREE).to_event(1),
    "IntervalCensoredDistribution": lambda t: dist.IntervalCensoredDistribution(normal(t), 0, 1),
    "LKJ": lambda t: dist.LKJ(3, 1 + t),
    "LKJCholesky": lambda t: dist.LKJCholesky(3, 1 + t),
    "LeftCensoredDistribution": lambda t: dist.LeftCensoredDistribution(normal(t), 1),
    "LeftTruncatedDistribution": lambda t: dist.TruncatedDistribution(normal(t), low=-t),
    "LowRankMultivariateNormal": lambda t: dist.LowRankMultivariateNormal(
        t * THREE, t * RING[:, :2], t + THREE
    ),
    "LowerTruncatedPowerLaw": lambda t: dist.LowerTruncatedPowerLaw(-2 - t, t / 9),
    "MaskedDistribution": lambda t: normal(t).mask(t > 0.3),
    "MatrixNormal": lambda t: dist.MatrixNormal(
        t * RING, *[within(constraints.lower_cholesky, t)] * 2
    ),
    "MixtureGeneral": lambda t: dist.MixtureGeneral(
        mixing(t), [normal(t), dist.Cauchy(t), normal(2 * t)]
    ),
    "MixtureSameFamily": lambda t: dist.MixtureSameFamily(mixing(t), normal(t * THREE)),
    "MultivariateNormal": lambda t: dist.MultivariateNormal(t * THREE, covariance(t)),
    "RightCensoredDistribution": lambda t: dist.RightCensoredDistribution(normal(t), 1),
    "RightTruncatedDistribution": lambda t: dist.TruncatedDistribution(normal(t), high=2 + t),
    "SineSkewed": lambda t: dist.SineSkewed(dist.VonMises(t * THREE, t).to_event(1), t * THREE / 3),
    "TransformedDistribution": lambda t: dist.TransformedDistribution(
        normal(t), dist.transforms.SigmoidTransform()
    ),
    "TwoSidedTruncatedDistribution": lambda t: dist.TruncatedDistribution(
        normal(t), low=-t, high=2 + t
    ),
    "LeftTruncatedGamma": lambda t: dist.LeftTruncatedGamma(dist.Gamma(t, t), t / 9),
    "RightTruncatedGamma": lambda t: dist.RightTruncatedGamma(dist.Gamma(t, t), 9 + t),
    "TwoSidedTruncatedGamma": lambda t: dist.TwoSidedTruncatedGamma(dist.Gamma(t, t), t / 9, 9 + t),
    "Unit": lambda t: dist.Unit(t),
    "ZeroSumNormal": lambda t: dist.ZeroSumNormal(t, (3,)),
    **{
        name: lambda t, name=name: getattr(dist, name)(t / 9, 9 + t)
        for name in ("Uniform", "LogUniform")
    },
    **{
        name: lambda t, name=name: getattr(dist, name)(4 + t, covariance(t))
        for name in ("Wishart", "WishartCholesky", "InverseWishart", "InverseWishartCholesky")
    },
    "CirculantNormal": lambda t: dist.CirculantNormal(t * THREE, jnp.array([3.0, 1, 1]) * t),
    "GaussianCopulaBeta": lambda t: dist.GaussianCopulaBeta(
        t + THREE, 1 + t, within(constraints.corr_matrix, t)
    ),
    "SineBivariateVonMises": lambda t: dist.SineBivariateVonMises(t, t, 1 + t, 1 + t, t / 2),
    "HurdleProbs": lambda t: dist.HurdleProbs(dist.Poisson(t), t),
    "HurdleLogits": lambda t: dist.HurdleLogits(dist.Poisson(t), t),
    "ZeroInflatedProbs": lambda t: dist.discrete.ZeroInflatedProbs(dist.Poisson(t), t),
    "ZeroInflatedLogits": lambda t: dist.discrete.ZeroInflatedLogits(dist.Poisson(t), t),
}


def numpyro_density(name):
    kind = getattr(dist, name)

    def law(t):
        if name in BY_HAND:
            return BY_HAND[name](t)
        arguments = inspect.signature(kind.__init__).parameters
        return kind(
            **{key: within(x, t) for key, x in kind.arg_constraints.items() if key in arguments}
        )

    with jax.ensure_compile_time_eval():
        example = law(0.5)
    blank = np.full(example.shape(), 0.2)
    if example.support.is_discrete:
        value = np.ones(example.shape(), int)
    elif name == "ProjectedNormal":
        value = THREE / np.linalg.norm(THREE)
    elif name in ("Delta", "Unit"):
        value = 0 * blank
    else:
        transform = dist.biject_to(example.support)
        value = np.asarray(transform(np.full(transform.inverse_shape(blank.shape), 0.2)))
    return lambda t: jnp.sum(law(t).log_prob(jnp.asarray(value)))


def scipy_density(name):
    module = getattr(stats, name)
    special = {
        "dirichlet": lambda t: module.logpdf(THREE / THREE.sum(), t + THREE),
        "multinomial": lambda t: module.logpmf(np.ones(3, int), 3, jax.nn.softmax(t * THREE)),
        "multivariate_normal": lambda t: module.logpdf(THREE, t * THREE, covariance(t)),
        "gaussian_kde": lambda t: module(t * THREE).logpdf(0.3)[0],
        "truncnorm": lambda t: module.logpdf(0.3, -t, 1 + t, t, 1 + t),
    }
    if name in special:
        return special[name]
    is_continuous = hasattr(module, "logpdf")
    function = module.logpdf if is_continuous else module.logpmf
    _, *names = inspect.signature(function).parameters

    def argument(key, t):
        return {"n": 3, "loc": -t if is_continuous else 0, "scale": 1 + t}.get(key, t)

    return lambda t: function(
        0.95 if is_continuous else 1, **{key: argument(key, t) for key in names}
    )


def every_density():
    for name in dist.__all__:
        kind = getattr(dist, name)
        if (
            inspect.isclass(kind)
            and issubclass(kind, dist.Distribution)
            and kind is not dist.Distribution
        ):
            yield name, numpyro_density(name)
    for name in dir(stats):
        if not name.startswith("_") and {"logpdf", "logpmf"} & {*dir(getattr(stats, name))}:
            yield f"stats.{name}", scipy_density(name)


def obstacle(density):
    shapes = {"": jax.ShapeDtypeStruct((), np.float64)}
    traced = trace_model("The model", lambda a, x: density(a * x), Structure.of(1.0), shapes)
    try:
        kernel.write_loop(stage(traced, Kind(), True, True), 8, OneSweep(1), Cpu(), np.dtype(float))
    except ir.Unsupported as error:
        return str(error)
    return None


@pytest.mark.slow
def test_nine_in_ten_compile_and_are_right_and_the_manual_lists_the_rest():
    densities = dict(every_density())
    obstacles = {
        name: reason for name, density in densities.items() if (reason := obstacle(density))
    }
    print(len(densities), obstacles)
    assert len(obstacles) <= 0.1 * len(densities) and len(densities) > 100
    manual = (pathlib.Path(__file__).parents[3] / "docs" / "performance.md").read_text()
    assert not [name for name in obstacles if f"`{name}`" not in manual]
    # One in eight is run too. Every primitive has a test of its own.
    for name in [name for name in densities if name not in obstacles][::8]:

        def model(a, x, density=densities[name]):
            return density(a * x)

        built = le.Likelihood(model, le.Rows(X), 1.0, kernel="compiled")
        plain = jax.jit(
            jax.value_and_grad(lambda a, model=model: jax.vmap(model, (None, 0))(a, X).sum())
        )
        np.testing.assert_allclose(
            jax.value_and_grad(built)(0.8), plain(0.8), 1e-8, 1e-10, err_msg=name
        )
