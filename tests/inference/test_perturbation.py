import numpy as np

from benchmarks.suite import perturbation
from likelihood_engine._inference.smc import adaptation, stages
from likelihood_engine._inference.smc.sampler import ParticleSampler


def test_the_suite_moves_the_numbers_wherever_they_are_used_and_puts_them_back():
    def values():
        return np.array([getattr(*constant) for constant in perturbation.constants()], float)

    before, tuning = values(), ParticleSampler.tuning
    with perturbation.perturbed(np.random.default_rng(0)):
        assert np.mean(values() != before) > 0.8 and (values() > 0).all()
        assert stages.WIDENING == adaptation.WIDENING != 1.25
        assert 0 < ParticleSampler.tuning.tempering.kept != tuning.tempering.kept
    assert (values() == before).all() and ParticleSampler.tuning is tuning
