"""The configs that analyse a mock catalogue of each standard model, with its truth."""

from .._mocks.detection import FORMAT_VERSION

TRUTHS = {
    "gwtc3": """alpha 3.4, beta 1.1, mmin 5.1, mmax 87, lam 0.04, mpp 34, sigpp 3.6, delta_m 4.8,
        mu_chi 0.28, sigma_chi 0.03, xi_spin 0.66, sigma_spin 1.5, lamb 2.7""",
    "gwtc4": """alpha_1 1.7, alpha_2 4.5, break_mass 36, mpp_1 9.8, sigpp_1 0.7, mpp_2 33,
        sigpp_2 4, lam_0 0.36, lam_1 0.59, mlow_1 5, delta_m_1 4.3, mlow_2 3.5, delta_m_2 4.9,
        beta 1.2, mu_chi 0.1, sigma_chi 0.3, xi_spin 0.6, mu_spin 0.3, sigma_spin 0.8, lamb 3.2""",
}


def standard_config(name: str) -> str:
    truth = "\n".join(" = ".join(entry.split()) for entry in TRUTHS[name].split(","))
    return f"""format_version = {FORMAT_VERSION}

[events]
reader = "lvk"
files = "events"
table = "events.csv"
ifar_threshold = 1

[injections]
reader = "lvk"
file = "injections.hdf5"
ifar_threshold = 1
snr_threshold = 10

[model]
function = "{name}"
prior = "{name}"
max_variance = 2
taper = true

[sampler]
name = "smc"
seed = 0
draws = 500

[sampler.hmc]
chains = 32

[truth]
{truth}
"""
