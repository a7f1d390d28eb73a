"""Break each sampler in a copy of the checkout, one fault at a time, and see that a test notices.

``python tests/inference/break_on_purpose.py [WORD ...]`` tries the faults whose names have one of
those words, or all of them. It exits with 1 if any goes unnoticed.
"""

import concurrent.futures
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[2]
MCMC, SMC, PROPOSALS = "_inference/mcmc/", "_inference/smc/", "_inference/proposals/"
KNOWN = "test_sample.py::test_known_posterior_with_a_hard_edge"
HONEST = "test_smc.py::test_the_effective_size_and_the_evidences_error_are_honest"
TWO_STAGES = "test_proposal.py::test_two_stages_leave_the_evidence_unbiased_and_its_error_honest"
DENSITY = "test_proposal.py"
# A name, the file, what stands there, what takes its place, and the test that must fail.
FAULTS = [
    (
        "probit's Jacobian",
        "_posterior/prior.py",
        "log_density + jacobian",
        "log_density",
        f"{KNOWN}[nuts]",
    ),
    (
        "prior's Jacobian",
        "_posterior/bounds.py",
        " + summed(transform.log_abs_det_jacobian(free, value))",
        "",
        f"{KNOWN}[nuts]",
    ),
    (
        "NUTS momentum",
        MCMC + "nuts.py",
        "jnp.zeros(size), momentum,",
        "jnp.zeros(size), 1.2 * momentum,",
        f"{KNOWN}[nuts]",
    ),
    (
        "NUTS stale gradient",
        MCMC + "transition.py",
        "jnp.where(is_still,",
        "jnp.where(True,",
        "test_jumps.py::test_the_gradient_that_a_chain_keeps_is_the_one_where_it_is",
    ),
    (
        "centring's Jacobian",
        "_posterior/centring.py",
        "- jnp.log(narrowing)",
        "- 0.9 * jnp.log(narrowing)",
        "test_centring.py::test_the_change_of_coordinates_has_its_inverse_and_its_jacobian",
    ),
    (
        "HMC's step",
        MCMC + "hmc.py",
        "(chains.position, end.position)",
        "(chains.position, 0.9 * end.position)",
        "test_centring.py::test_schools_with_poor_sharp_and_mixed_measurements[hmc]",
    ),
    (
        "edge acceptance",
        MCMC + "edges.py",
        "jnp.log(chance)",
        "1.3 * jnp.log(chance)",
        f"{KNOWN}[nuts]",
    ),
    (
        "mirror acceptance",
        MCMC + "mirror.py",
        "chance / (1 - chance)",
        "chance / (4 - 4 * chance)",
        "test_verdicts.py::test_an_angle_crosses_from_pi_to_minus_pi",
    ),
    (
        "jump's Hastings ratio",
        MCMC + "crank_nicolson.py",
        "- log_hastings",
        "- 0.9 * log_hastings",
        "test_jumps.py",
    ),
    (
        "Metropolis acceptance",
        MCMC + "metropolis.py",
        "needed < lp",
        "needed - 0.5 < lp",
        f"{KNOWN}[nuts]",
    ),
    (
        "flow's target",
        MCMC + "flowmc.py",
        "position(z)),",
        "position(z)) - 0.2 * z @ z,",
        f"{KNOWN}[flowmc]",
    ),
    (
        "flow's whitening",
        MCMC + "flowmc.py",
        "whiten(flow.factor, chain.position - flow.center)",
        "whiten(flow.factor, chain.position - flow.center) / 2",
        f"{KNOWN}[flowmc]",
    ),
    (
        "flowMC's local target",
        MCMC + "flowmc.py",
        "(chain.position, z)),",
        "(chain.position, 1.2 * z)) + z[0],",
        f"{KNOWN}[flowmc]",
    ),
    (
        "SMC weight without its chance",
        SMC + "importance.py",
        "- np.log(chances)",
        "- 0.95 * np.log(chances)",
        TWO_STAGES,
    ),
    (
        "SMC count of candidates",
        SMC + "importance.py",
        "inclusion[kept], len(candidates))",
        "inclusion[kept], count)",
        "test_smc_subsets.py::test_a_subset_that_is_wrong_only_costs_time",
    ),
    (
        "SMC triangular map's Jacobian",
        PROPOSALS + "triangular.py",
        "= -log_widths.sum",
        "= -0.98 * log_widths.sum",
        DENSITY,
    ),
    (
        "SMC flow's Jacobian",
        PROPOSALS + "flow.py",
        "log_jacobian -= log_volumes\n        return",
        "log_jacobian -= 0.98 * log_volumes\n        return",
        DENSITY,
    ),
    (
        "SMC mixture's volume",
        PROPOSALS + "mixture.py",
        "- volumes",
        "- 0.98 * volumes",
        "test_smc.py::test_the_evidences_error_is_its_spread_over_many_seeds",
    ),
    ("SMC error", SMC + "importance.py", "np.sqrt(max(", "0.6 * np.sqrt(max(", HONEST),
    (
        "SMC resampling",
        SMC + "sampler.py",
        "resample(draws.weights,",
        "resample(draws.weights**0.5,",
        HONEST,
    ),
    (
        "SMC tempering's acceptance",
        SMC + "tempering.py",
        "- self.mixture.log_density(particles.x)",
        "",
        "test_smc.py::test_the_particles_keep_to_their_target_under_a_mixture_that_fits_it_badly",
    ),
    (
        "SMC prior share",
        SMC + "tempering.py",
        "+= np.log(share)",
        "+= 1.04 * np.log(share)",
        "test_smc.py::test_the_share_that_a_limit_keeps_is_unbiased",
    ),
    (
        "bridge's odds",
        "_inference/evidence.py",
        "np.exp(log_odds) * on_held",
        "np.exp(log_odds + 0.05) * on_held",
        "test_evidence.py::test_against_a_closed_form_with_selection",
    ),
]


def is_noticed(file, right, wrong, test):
    with tempfile.TemporaryDirectory() as folder:
        for part in ("likelihood_engine", "tests", "benchmarks"):
            shutil.copytree(ROOT / part, pathlib.Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        source = pathlib.Path(folder, "likelihood_engine", file)
        assert source.read_text().count(right) == 1, f"{file} must have {right!r} once"
        source.write_text(source.read_text().replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-x", "--tb=line", f"tests/inference/{test}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout
    return next((line for line in done.stdout.splitlines() if line.startswith("FAILED")), None)


if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    chosen = {name: fault for name, *fault in FAULTS if any(word in name for word in words)}
    unnoticed = 0
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        failures = pool.map(lambda fault: is_noticed(*fault), chosen.values())
        for name, failure in zip(chosen, failures):
            unnoticed += not failure
            print(f"{name}: {failure or 'UNNOTICED'}", flush=True)
    sys.exit(bool(unnoticed))
