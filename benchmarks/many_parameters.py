"""NUTS on a spline of a thousand heights, under a prior that ties each to its neighbours."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import GaussianRandomWalk
from scipy import stats

import likelihood_engine as le
from likelihood_engine import gw
from likelihood_engine._inference.convergence import summarise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--knots", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=300)
    arguments = parser.parse_args()
    knots, random = np.linspace(-5, 5, arguments.knots), np.random.default_rng(0)
    measured = random.normal(random.choice([-1.5, 1.5], 300), np.hypot(0.6, 0.2))
    samples = random.normal(measured[:, None], 0.2, (300, 64))
    likelihood = le.Likelihood(
        lambda heights, x: gw.spline(x, knots, heights),
        le.Events.from_padded(samples, log_ref_prior=0.0),
        jnp.zeros(len(knots)),
    )
    posterior = le.Posterior(likelihood, GaussianRandomWalk(4 / len(knots) ** 0.5, len(knots)))
    result = le.sample(posterior, key=jax.random.key(0), draws=arguments.draws, progress=False)

    rows, heights = summarise(result), result["posterior"]["params"].values.reshape(-1, len(knots))
    curves = np.exp(heights) / np.trapezoid(np.exp(heights), knots)[:, None]
    low, high = np.quantile(curves, [0.05, 0.95], axis=0)
    true = stats.norm([[-1.5], [1.5]], 0.6).pdf(knots).mean(axis=0)
    print(
        f"{result.attrs['sampling_time']:.0f} s, {result.attrs['gradient_calls']:,} gradients, "
        f"{float(result['sample_stats']['n_steps'].mean()):.0f} for a draw after the warm-up, "
        f"least effective draws {min(row.effective for row in rows):.0f}, "
        f"highest R-hat {max(row.r_hat for row in rows):.3f}. The 90% band holds the true density "
        f"at {np.mean(((low < true) & (true < high))[true > 0.01]):.0%} of the knots where that is "
        "over 0.01."
    )


if __name__ == "__main__":
    main()
