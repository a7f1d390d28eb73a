"""Over many seeds, the particle sampler's spread against the errors that it claims."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from arviz_stats.base import array_stats
from jax.scipy.stats import norm
from numpyro.distributions import Normal
from scipy import integrate, stats

import likelihood_engine as le

_RIDGE = 0.2


def curved_ridges(pairs: int) -> tuple[le.Posterior, float]:
    """Each second coordinate lies on a parabola of the one before. Also gives the log evidence."""

    def model(x: jax.Array, sample: jax.Array) -> jax.Array:
        return jnp.sum(norm.logpdf(x[1::2], x[::2] ** 2 - 1 + sample, _RIDGE))

    def pair(x: float) -> float:
        return stats.norm.pdf(x) * stats.norm.pdf(x**2 - 1, 0, np.hypot(1, _RIDGE))

    likelihood = le.Likelihood(model, le.Events([[0.0]], log_ref_prior=0.0), np.zeros(2 * pairs))
    return le.Posterior(likelihood, Normal(0.0, 1.0)), pairs * np.log(
        integrate.quad(pair, -8, 8)[0]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=3, help="half the number of parameters")
    arguments = parser.parse_args()
    posterior, exact = curved_ridges(arguments.pairs)
    runs, evidences = [], []
    for key in map(jax.random.key, range(arguments.seeds)):
        result = le.sample(posterior, sampler="smc", key=key, draws=250, progress=False)
        bridged = le.evidence(posterior, result, key=key)
        runs.append(np.moveaxis(result["posterior"]["params"].values, -1, 0))
        own = result.attrs["log_evidence"], result.attrs["log_evidence_error"]
        evidences.append([own, (bridged.log_evidence, bridged.error)])

    # A median's error is that of a share of one half, once it is put as a rank among all draws.
    draws = np.array(runs)
    medians = np.median(draws, axis=(2, 3))
    ranks = (draws[None] < medians[:, None, :, None, None]).mean(axis=(1, 3, 4))
    claimed = np.mean(0.25 / array_stats.ess(draws))
    ratio = np.sqrt(ranks.var(axis=0, ddof=1).mean() / claimed)
    print(f"medians: their spread is {ratio:.2f} of what ArviZ's effective size gives")
    for name, (values, errors) in zip(["smc", "evidence"], np.transpose(evidences, (1, 2, 0))):
        error = np.sqrt(np.mean(errors**2))
        print(
            f"{name}: the log evidence is off by {values.mean() - exact:.3f} on average, and its "
            f"spread is {values.std(ddof=1) / error:.2f} of its error of {error:.3f}"
        )


if __name__ == "__main__":
    main()
