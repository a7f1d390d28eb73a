import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, likelihood, mesh

import likelihood_engine as le


def test_failures_stay_in_their_chain_and_are_named(kernel):
    def model(p, x):
        density = jnp.where((x >= p["low"]) & (x <= 10), p["a"] * x, -jnp.inf)
        return density + jnp.where(x == 7, p["fault"], 0)

    events = le.Events({"heavy": [6.0, 7.0], "light": [1.0, 2.0]}, log_ref_prior=0.0)
    good = {"a": 0.0, "fault": 0.0, "low": 0.0}
    built = le.Likelihood(model, events, good, mesh=mesh(2), kernel=kernel)
    faults = [{"fault": np.nan}, {"fault": np.inf}, {"fault": np.nan, "low": 5.0}]
    batch = le.stack([good | change for change in [{}, {"low": 5.0}, *faults]])
    values, gradients = jax.vmap(jax.value_and_grad(built))(batch)
    assert_close(values, np.array([0, -np.inf, np.nan, np.nan, np.nan]))
    assert_close(gradients["a"][:2], np.array([8.0, 0.0]))

    _, empty, *faulty = le.unstack(jax.vmap(built.diagnostics)(batch))
    assert empty.variance == np.inf
    assert "no sample has weight in 'light'" in str(empty)
    assert all("NaN or +inf in 'heavy'" in str(parts) for parts in faulty)


def test_zero_weight_hides_any_derivative(kernel):
    built = likelihood(
        [[1.0, 0.0]], lambda a, x: jnp.log(x * jnp.exp(-(2 - x) * a)), 1.0, kernel=kernel
    )
    assert_close(jax.value_and_grad(built)(1.0), (-1.693147, -1.0), 1e-6)


def test_zero_weight_hides_higher_derivatives_too():
    built = likelihood([[1.0, 0.0]], lambda a, x: jnp.log(x * jnp.exp(-(a**3))), 1.0)
    assert_close(jax.grad(jax.grad(built))(2.0), -12.0)
    assert_close(jax.grad(jax.grad(jax.grad(built)))(2.0), -6.0)


@pytest.mark.parametrize("poisson", [False, True])
def test_a_failed_selection_function_is_never_a_reward(poisson):
    selection = lambda a: jnp.log(jnp.sqrt(a))  # noqa: E731
    built = likelihood(
        [[1.0], [2.0]], lambda a, x: a * x, 1.0, selection=selection, poisson=poisson
    )
    values, gradients = jax.vmap(jax.value_and_grad(built))(jnp.array([4.0, 0.0, -1.0]))
    assert_close(values, np.array([10 if poisson else 12 - np.log(4), -np.inf, np.nan]))
    assert_close(gradients[:2], np.array([2.75, 0.0]))


def test_injections_without_weight():
    found = le.Injections([-1.0, -2.0], log_ref_prior=0.0, total=5)
    built = likelihood([[1.0]], lambda a, x: jnp.log(a * jnp.maximum(x, 0)), 1.0, selection=found)
    assert_close(jax.value_and_grad(built)(1.0), (-np.inf, 0.0))
