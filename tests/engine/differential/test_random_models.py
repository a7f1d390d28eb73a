import pytest
from random_models import compare


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_against_plain_jax(seed):
    _, faults = compare(seed)
    assert not faults
