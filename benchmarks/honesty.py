"""Over many seeds, the particle sampler's spread against the errors that it claims."""

import argparse
import pathlib
import warnings

import jax
import numpy as np
from arviz_stats.base import array_stats

import likelihood_engine as le
from likelihood_engine._inference.diagnostics import scalar_draws

from .answer import posterior_of
from .suite import hard


def measure(name: str, posterior: le.Posterior, exact: float, seeds: int, draws: int) -> None:
    runs, evidences, warned = [], [], 0
    for key in map(jax.random.key, range(seeds)):
        with warnings.catch_warnings(record=True, action="always") as said:
            result = le.sample(posterior, sampler="smc", key=key, draws=draws, progress=False)
        warned += any("Monte Carlo noise" not in str(warning.message) for warning in said)
        runs.append(list(scalar_draws(result).values()))
        evidences.append([result.attrs["log_evidence"], result.attrs["log_evidence_error"]])

    # A median's error is that of a share of one half, once it is put as a rank among all draws.
    drawn, (values, errors) = np.array(runs), np.transpose(evidences)
    medians = np.median(drawn, axis=(2, 3))
    ranks = (drawn[None] < medians[:, None, :, None, None]).mean(axis=(1, 3, 4))
    of_medians = np.sqrt(ranks.var(axis=0, ddof=1).mean() / np.mean(0.25 / array_stats.ess(drawn)))
    error = np.sqrt(np.mean(errors**2))
    print(
        f"| {name} | {values.mean():.3f} | {exact:.3f} | {error:.3f} | "
        f"{values.std(ddof=1) / error:.2f} | {of_medians:.2f} | {warned} |",
        flush=True,
    )


def main() -> None:
    cases = hard.problems()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases)[:5])
    parser.add_argument("--config", type=pathlib.Path, help="an analysis, in place of the cases")
    parser.add_argument("--data", type=pathlib.Path, help="the folder of its files")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--draws", type=int, default=1000, help="of each of four chains")
    arguments = parser.parse_args()
    print("| case | log evidence | exact | claimed error | spread over that | medians' | warned |")
    print("|---" * 7 + "|")
    sizes = arguments.seeds, arguments.draws
    if config := arguments.config:
        measure(config.stem, posterior_of(config, arguments.data or config.parent), np.nan, *sizes)
        return
    for name in arguments.cases:
        problem = cases[name]()
        measure(name, problem.posterior(), problem.answer().log_evidence, *sizes)


if __name__ == "__main__":
    main()
