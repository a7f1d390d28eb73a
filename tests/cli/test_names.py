"""The command line reads the columns that the model would find from Python."""

import numpy as np
import pytest
from oracle import assert_close

from likelihood_engine._cli.config import read_config
from likelihood_engine._cli.problem import build_posterior

CONFIG = """
[events]
files = "*.csv"
log_ref_prior = 0
[model]
function = "model.py:model"
[fixed]
b = 10.0
[priors]
a = { distribution = "Uniform", low = 0, high = 2 }
[compute]
"""


def build(folder, expression, table, compute=""):
    (folder / "one.csv").write_text(table)
    (folder / "model.py").write_text(f"def model(p, s):\n    return {expression}\n")
    (folder / "run.toml").write_text(CONFIG + compute)
    return build_posterior(read_config(folder / "run.toml"), folder).likelihood


@pytest.mark.parametrize(
    ("z", "with_z", "without_z"),
    [
        ('s.get("z", 0.5)', 3, 0.5),
        ('(s["z"] if "z" in s else s["y"])', 3, 7),
        ("sum(s.values())", 12, 9),
        ("sum(s[name] for name in s)", 12, 9),
        ('{"z": 0.5, **s}["z"]', 3, 0.5),
        ('({"z": 0.5} | s)["z"]', 3, 0.5),
        ("len(s)", 3, 2),
    ],
)
def test_every_way_of_asking_for_a_column(z, with_z, without_z, tmp_path):
    model = f'p["a"] * s["x"] + p.get("b", 0.0) + {z}'
    for table, expected in [("x,y,z\n2,7,3\n", with_z), ("x,y\n2,7\n", without_z)]:
        assert_close(build(tmp_path, model, table)({"a": 1.0, "b": 10.0}), 12 + expected)


def test_a_column_that_is_not_asked_for_may_hold_anything(tmp_path):
    model, table = 'p["a"] * p["b"] * s.get("z", 0.0)', "note,y,z\nfine,nan,3\n"
    built = build(tmp_path, model, table, compute='kernel = "portable"')
    assert built.kernel == "portable"
    np.testing.assert_allclose(built({"a": 1.0, "b": 10.0}), 30)
