import jax
import numpy as np
import pytest

from likelihood_engine._engine.reduce.segments import over_run


@pytest.mark.parametrize(("count", "scatter"), [(10, True), (500, True), (5000, False)])
def test_sums_and_maxima_over_runs(count, scatter):
    random = np.random.default_rng(count)
    values, labels = random.normal(size=count), np.cumsum(random.uniform(size=count) < 0.2)
    labels -= labels[0]
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    for kind, combine in [("sum", np.add), ("max", np.maximum)]:
        result = jax.jit(over_run, static_argnums=(0, 3))(kind, values, labels, scatter)
        np.testing.assert_allclose(result, combine.reduceat(values, starts)[labels], atol=1e-13)
