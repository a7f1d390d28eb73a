"""Weights, event data, rows, several data sets and any prior, from a config."""

import numpy as np
import pytest
from oracle import assert_close
from scipy import stats

import likelihood_engine as le
from likelihood_engine._cli.config import parse_config
from likelihood_engine._cli.priors import build_prior
from likelihood_engine._cli.problem import build_posterior

FILES = {
    "samples.csv": "event,x,weight\n007,0,9\n007,2,1\n007,5,0\nb,1,2\n",
    "events.csv": "Name,comment,host,n\nb,,2,3\nspare,odd,0,0\n007,fine,1,1\n",
    "found.csv": "d,weight\n1,2\n3,2\n",
    "lab.csv": "note,Y\nfirst,1\nsecond,4\n",
    "model.py": """
import jax.numpy as jnp
import numpyro.distributions as dist
def model(p, s): return p["a"] * s["x"] * s["host"]
def plain(p, s): return p["a"] * s["x"]
def term(p, log_z, event): return jnp.logaddexp(log_z, jnp.log(p["b"] * event["n"]))
def seen(p, s): return jnp.log(p["a"] * s["d"])
def lab(p, row): return -p["c"] * row["y"]
def gauge(p): return -p["b"] ** 2
def wide(p): return dist.Normal(0.0, 2 * p["tau"])
""",
}
JOINT = """
[model]
function = "model.py:model"
factors = ["model.py:gauge"]
[datasets.sky]
events = { files = "samples.csv", event_column = "event", log_ref_prior = 0, weights = "weight" }
event_data.file = "events.csv"
injections = { file = "found.csv", log_ref_prior = 0, total = 8, time = 1, weights = "weight" }
model = { event_term = "model.py:term", selection_model = "model.py:seen" }
[datasets.lab]
rows.file = "lab.csv"
model.function = "model.py:lab"
[hyperparameters]
tau = { distribution = "HalfNormal", scale = 1 }
[priors]
a = { distribution = "LogNormal", loc = 0, scale = "tau" }
b = { distribution = "Uniform", low = 0, high = 2 }
c = { function = "model.py:wide" }
"""
PLAIN = """
model.function = "model.py:plain"
priors.a = { distribution = "Normal", loc = 0, scale = 1 }
[events]
files = "samples.csv"
event_column = "event"
log_ref_prior = 0
"""


@pytest.fixture
def build(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return lambda text: build_posterior(parse_config(text, tmp_path / "run.toml"), tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_joint_analysis(build):
    posterior, at = build(JOINT), {"tau": 0.5, "a": 1.0, "b": 0.5, "c": 0.2}
    sky = np.log((9 + np.e**2) / 10 + 0.5) + np.log(np.e**2 + 1.5)  # The selection is 1.
    assert_close(posterior.log_likelihood(at), sky - 1.0 - 0.25)
    laws = stats.halfnorm(), stats.lognorm(0.5), stats.uniform(0, 2), stats.norm()
    assert_close(posterior.log_prior(at), sum(x.logpdf(y) for x, y in zip(laws, at.values())))
    assert list(posterior.likelihood) == ["sky", "lab"]


def test_a_files_weights_are_used_or_named(build, tmp_path, recwarn):
    weighted = 1 + 0.494029
    assert_close(build(PLAIN + 'weights = "weight"').likelihood({"a": 1.0}), weighted, 1e-6)
    build(PLAIN + "log_weights = 0")
    options = {"log_ref_prior": 0.0, "event_column": "event", "columns": ["x", "weight"]}
    events = le.io.read_events(
        tmp_path / "samples.csv",
        log_weights=lambda table: np.log(table["weight"]),
        event_data={"event": ["b", "007"], "host": [1, 1]},
        **options,
    )
    assert_close(
        le.Likelihood(lambda a, s: a * s["x"] * s["host"], events, 1.0)(1.0), weighted, 1e-6
    )
    assert not recwarn.list
    with pytest.raises(ValueError, match=r'samples\.csv has a column .weight.*weights = "weight"'):
        build(PLAIN)
    for columns in (None, ["x"], ["x", "weight"]):
        with pytest.raises(ValueError, match=r"samples\.csv has a column 'weight'"):
            events = le.io.read_events(tmp_path / "samples.csv", **options | {"columns": columns})
            le.Likelihood(lambda a, s: a * s["x"], events, 1.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("[hyperparameters]", "[rows]\n[hyperparameters]"), "rows has no use beside datasets"),
        (("rows.file", "rows.fille"), "datasets.lab.rows.fille is not a known key"),
        (("b = {", "bb = {"), "priors.b is missing"),
        (('"events.csv"', '"lab.csv"'), "lab.csv has no column 'n'"),
        (('"model.py:gauge"', '"model.py:lab"'), "factors repeats a name"),
    ],
)
def test_mistakes_are_explained(build, change, message):
    with pytest.raises(ValueError, match=message):
        build(JOINT.replace(*change))


@pytest.mark.parametrize(
    ("entry", "x", "expected"),
    [
        (
            '"TruncatedNormal", loc = 1, scale = 2, low = 0',
            0.5,
            stats.truncnorm(-0.5, np.inf, 1, 2).logpdf,
        ),
        (
            '"TruncatedDistribution", high = 1, '
            'base_dist = { distribution = "Laplace", loc = "m", scale = 1 }',
            0.5,
            lambda x: stats.laplace.logpdf(x, 0.25) - stats.laplace.logcdf(1, 0.25),
        ),
        (
            '"MultivariateNormal", loc = ["m", 1], covariance_matrix = [[2, 1], [1, 3]]',
            [0.1, 0.2],
            stats.multivariate_normal([0.25, 1], [[2, 1], [1, 3]]).logpdf,
        ),
        (
            '"Dirichlet", concentration = [1, 2, 3]',
            [0.2, 0.3, 0.5],
            stats.dirichlet([1, 2, 3]).logpdf,
        ),
        (
            '"Normal", loc = [0, 1], scale = 2, size = [3, 2]',
            np.ones((3, 2)),
            stats.norm([0, 1], 2).logpdf,
        ),
        (
            '"LKJ", dimension = 2, concentration = 1, sample_method = "cvine"',
            np.eye(2),
            lambda _: np.log(0.5),
        ),
        (
            '"GaussianRandomWalk", scale = "m", num_steps = 2',
            [0.1, 0.3],
            lambda _: stats.norm.logpdf([0.1, 0.2], 0, 0.25).sum(),
        ),
        (
            '"Mixture", mixing_distribution = { distribution = "Categorical", '
            "probs = [0.3, 0.7] }, "
            'component_distributions = [{ distribution = "Normal", loc = 0, scale = 1 }, '
            '{ distribution = "Cauchy", loc = 1, scale = 1 }]',
            0.5,
            lambda x: np.log(0.3 * stats.norm.pdf(x) + 0.7 * stats.cauchy.pdf(x, 1)),
        ),
        (
            '"TransformedDistribution", '
            'base_distribution = { distribution = "Normal", loc = 0, scale = 1 }, '
            'transforms = [{ transform = "ExpTransform" }]',
            0.5,
            stats.lognorm(1).logpdf,
        ),
        (
            '"ImproperUniform", support = "positive", batch_shape = [], event_shape = []',
            2.0,
            lambda _: 0.0,
        ),
    ],
    ids=lambda x: x.split('"')[1] if isinstance(x, str) else "",
)
def test_any_prior(entry, x, expected, tmp_path):
    config = parse_config(f"[priors]\na = {{ distribution = {entry} }}", tmp_path / "run.toml")
    law = build_prior(config)[1]["a"]({"m": 0.25})
    assert_close(law.log_prob(np.asarray(x)), expected(x))


def test_chains_are_named_by_event_and_lose_their_burn_in(build, tmp_path):
    for name, x in [("one", 1), ("two", 2)]:
        (tmp_path / f"{name}.txt").write_text(f"# weight minuslogpost x\n1 9 70\n{x} 0 {x}\n")
    (tmp_path / "slope.py").write_text("def model(p, s):\n    return p['a'] * s['x']\n")
    posterior = build("""
events = { files = { planet = ["one.txt", "two.txt"] }, burn_in = 0.5, log_ref_prior = 0 }
model.function = "slope.py:model"
priors.a = { distribution = "Normal", loc = 0, scale = 1 }
""")
    assert_close(posterior.likelihood({"a": 1.0}), np.log((np.e + 2 * np.e**2) / 3))
