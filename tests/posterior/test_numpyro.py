"""A NumPyro model means here what NumPyro makes of it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from oracle import assert_close
from problems import MEAN, SD, X, assert_follows, location, normal_mean, with_selection
from scipy import stats

import likelihood_engine as le
from benchmarks import numpyro_models
from likelihood_engine._cli.main import main

KEY = jax.random.key(0)
OPTIONS = {"key": KEY, "progress": False}


def assert_numpyros(model, *arguments):
    """At a draw of the prior, which is not where the build has compared them."""
    posterior = le.Posterior.from_numpyro(model, *arguments)
    sites = handlers.trace(handlers.seed(model, 3)).get_trace(*arguments)
    values = {
        n: x["value"] for n, x in sites.items() if x["type"] == "sample" and not x["is_observed"]
    }

    def theirs(values):
        return log_density(handlers.seed(model, 0), arguments, {}, values)[0]

    def ours(values):
        return posterior.log_prior(values) + posterior.log_likelihood(values)

    assert_close(*(jax.jit(jax.value_and_grad(f))(values) for f in (ours, theirs)), 1e-9)
    return posterior


def random_model(seed):
    random = np.random.default_rng(seed)
    x, groups = random.normal(size=(40, 3)), random.integers(5, size=40)
    terms = random.permutation(7)[:3]
    family, link, wrapper = random.integers(6), random.integers(4), seed % 4
    mask, weights, columns = (
        random.random(40) < 0.8,
        random.uniform(0.5, 2, 40),
        random.integers(3, size=(40, 3)),
    )

    def model():
        b, tau = (
            sample("b", dist.Normal().expand([3]).to_event(1)),
            sample("tau", dist.HalfNormal()),
        )
        with plate("group", 5), handlers.reparam(config={"a": LocScaleReparam(seed % 2)}):
            a = sample("a", dist.Normal(b[0], tau))
        table, own = (
            sample("table", dist.Normal().expand([5, 3])),
            sample("own", dist.Normal().expand([40])),
        )
        predictors = [
            lambda: (x - jnp.mean(x, axis=0)) @ b,
            lambda: a[groups],
            lambda: jnp.sum(table[groups] * x, axis=-1),
            lambda: tau * own,
            lambda: jnp.cumsum(own) / 6,
            lambda: jax.nn.logsumexp(x @ table.T, axis=1),
            lambda: jnp.take_along_axis(table[groups], columns, axis=1).max(axis=1),
        ]
        eta = [jnp.tanh, jax.nn.softplus, jax.nn.relu, jnp.sin][link](
            sum(predictors[i]() for i in terms)
        )
        eta = numpyro.deterministic("eta", eta)
        law, y = [
            lambda: (dist.StudentT(4, eta, tau), x[:, 0]),
            lambda: (dist.Bernoulli(logits=eta), groups % 2),
            lambda: (dist.NegativeBinomial2(jnp.exp(eta), tau), groups),
            lambda: (dist.Categorical(logits=eta[:, None] * a), groups),
            lambda: (dist.MultivariateNormal(eta[:, None] * b, jnp.eye(3) + tau), x),
            lambda: (dist.OrderedLogistic(eta, jnp.cumsum(jnp.exp(a[:4]))), groups),
        ][family]()
        scale = [1.0, 0.3, weights, 1.0][wrapper]
        with plate("row", 40), handlers.scale(scale=scale), handlers.mask(mask=wrapper < 3 or mask):
            sample("y", law, obs=y)
        numpyro.factor("pull", -jnp.sum(b**2))

    return model


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.slow] * (x > 2)) for x in range(10)]
)
def test_random_models(seed):
    posterior = assert_numpyros(random_model(seed))
    assert "y: its terms are independent, so a Likelihood of 40 rows" in repr(posterior)
    assert "pull: a plain factor" in repr(posterior) and posterior.likelihood.kernel == "compiled"


@pytest.mark.slow
@pytest.mark.parametrize("make", numpyro_models.SMALL)
def test_the_standard_models_go_where_they_should(make):
    posterior = le.Posterior.from_numpyro(make(np.random.default_rng(0)))
    assert (posterior.likelihood is None) == (make is numpyro_models.autoregression)


def test_a_derivative_rule_of_the_users_own_is_kept():
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda x, dx: (rounded(*x), 3 * dx[0]))

    def model():
        sample("y", dist.Normal(rounded(sample("a", dist.Normal()) * X)), obs=X)

    assert assert_numpyros(model).likelihood is not None


def test_latent_sites_in_a_scan_under_a_scale_and_in_place_of_missing_data():
    def model(y):
        with handlers.scale(scale=0.5):
            width = sample("width", dist.HalfNormal())

        def step(before, now):
            state = sample("state", dist.Normal(0.9 * before, width))
            sample("y", dist.Normal(state), obs=now)
            return state, None

        scan(step, 0.0, y)
        with plate("row", 12):
            sample("z", dist.Normal(width), obs=np.where(X > 0, X, np.nan), obs_mask=X > 0)

    assert "state: a plain factor" in repr(assert_numpyros(model, X))


def mean_of(y=None):
    mu = sample("mu", dist.Normal(0.0, 2.0))
    with plate("lab", 3):
        numpyro.deterministic("shifted", mu + jnp.arange(3))
    with plate("row", 12):
        sample("y", dist.Normal(mu), obs=y)


def mean_of_a_series(y):
    def step(total, now):
        sample("y", dist.Normal(mu + 0 * total), obs=now)
        return total + now * mu, None

    mu = sample("mu", dist.Normal(0.0, 2.0))
    scan(step, 0.0, y)


EVIDENCE = stats.multivariate_normal(cov=np.eye(12) + 4).logpdf(X)


@pytest.mark.parametrize("model", [mean_of, mean_of_a_series])
def test_all_else_works_with_rows_and_with_none(model, tmp_path):
    posterior = pickle.loads(pickle.dumps(le.Posterior.from_numpyro(model, y=X)))
    assert (posterior.likelihood is None) == (model is mean_of_a_series)
    assert le.analysis.check(posterior, key=KEY).can_start
    assert_close(le.maximise(posterior, key=KEY).params["mu"], MEAN, 1e-6)
    le.sample(posterior, output=tmp_path, draws=500, **OPTIONS)
    result = le.sample(posterior, output=tmp_path, draws=2500, **OPTIONS)
    assert_follows(result["posterior"]["mu"], stats.norm(MEAN, SD))
    assert abs(le.evidence(posterior, result, key=KEY).log_evidence - EVIDENCE) < 0.02
    particles = le.sample(posterior, sampler="smc", draws=200, **OPTIONS)
    assert abs(particles.attrs["log_evidence"] - EVIDENCE) < 0.03
    le.analysis.write_report(particles, tmp_path / "page.html", likelihood=posterior.likelihood)
    assert le.analysis.monte_carlo_error(posterior.likelihood, result).total == 0
    with pytest.raises(ValueError, match="holds another run"):
        le.sample(
            le.Posterior.from_numpyro(model, X + 1e-6), output=tmp_path, draws=2500, **OPTIONS
        )


def test_plates_name_the_axes_and_the_draws_go_into_predictive():
    posterior = le.Posterior.from_numpyro(mean_of, X)
    result = le.sample(posterior, coords={"lab": list("abc")}, draws=300, **OPTIONS)
    drawn = result["posterior"]
    assert_close(drawn["shifted"].sel(lab="c").values, drawn["mu"].values + 2)
    assert_close(
        result["log_likelihood"]["y"].values, stats.norm.logpdf(X, drawn["mu"].values[..., None])
    )
    y = Predictive(mean_of, {n: x.values for n, x in drawn.data_vars.items()}, batch_ndims=2)(KEY)[
        "y"
    ]
    assert y.shape == (4, 300, 12) and abs(y.std() - np.hypot(1, SD)) < 0.03


def test_a_likelihood_in_a_factor_keeps_its_samples_and_its_selection():
    known, expected = with_selection(poisson=False)

    def model(weight=1.0):
        half = sample("half", dist.Normal())
        numpyro.factor("sky", weight * known.likelihood({"mu": 2 * half}) + 1.0)

    posterior = assert_numpyros(model)
    result = le.sample(posterior, sampler="smc", draws=200, **OPTIONS)
    assert posterior.likelihood is known.likelihood
    assert abs(result.attrs["log_evidence"] - expected - 1) < 0.03
    assert {"half", "mu", "rate_sky"} == set(result["posterior"].data_vars)
    assert result["log_likelihood"]["sky"].shape == (4, 200, 12)
    with pytest.raises(ValueError, match="Add each Likelihood's value as it is"):
        le.Posterior.from_numpyro(model, 0.5)


def test_a_model_as_the_prior():
    def prior():
        centre = sample("centre", dist.Normal(0.0, 3**0.5))
        return {"mu": sample("mu", dist.Normal(centre))}

    posterior = pickle.loads(pickle.dumps(le.Posterior(normal_mean().likelihood, prior)))
    drawn = le.sample(posterior, draws=2000, **OPTIONS)["posterior"]
    assert_follows(drawn["mu"], stats.norm(MEAN, SD))
    assert_follows(drawn["centre"] - 0.75 * drawn["mu"], stats.norm(0, 0.75**0.5))
    bare = le.Likelihood(lambda mu, x: location({"mu": mu}, x), le.Rows(X), 0.0)
    derived = le.Posterior(bare, lambda: 2 * sample("z", dist.Normal()))
    assert derived.to_params(np.array([0.3])) == {"z": 0.3, "params": 0.6}
    with pytest.raises(ValueError, match="other than its site 'mu'"):
        le.Posterior(normal_mean().likelihood, lambda: {"mu": 2 * sample("mu", dist.Normal())})


def test_a_model_as_the_prior_of_a_config_with_labelled_rows(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text(
        "lab,x\n" + "".join(f"{'ns'[i % 2]},{x}\n" for i, x in enumerate(X))
    )
    (tmp_path / "model.py").write_text(
        "import numpyro\n"
        "def model(p, row): return -0.5 * (row['x'] - p['a'][row['lab']]) ** 2\n"
        "from numpyro.distributions import Normal\n"
        "def prior(): return {'a': 2 * numpyro.sample('z', Normal().expand([2]))}\n"
    )
    (tmp_path / "run.toml").write_text(
        'rows = { file = "rows.csv" }\nsampler = { name = "smc", seed = 0, draws = 200 }\n'
        'model = { function = "model.py:model", prior = "model.py:prior" }\n'
    )
    assert main(["run", str(tmp_path / "run.toml"), "--output", str(tmp_path / "run")]) == 0
    assert (
        "a[s]" in capsys.readouterr().out and "a[n]" in (tmp_path / "run/report.html").read_text()
    )
    drawn = le.io.read_result(tmp_path / "run/posterior.nc")["posterior"]["a"].sel(lab="s")
    assert abs(drawn.mean() - X[1::2].sum() / 6.25) < 0.06


def test_discrete_latent_sites_and_subsampled_plates_are_refused_by_name():
    def subsampled():
        mu = sample("mu", dist.Normal())
        with plate("batch", 12, subsample_size=4) as rows:
            sample("y", dist.Normal(mu), obs=jnp.asarray(X)[rows])

    with pytest.raises(ValueError, match="plate 'batch' is subsampled"):
        le.Posterior.from_numpyro(subsampled)
    with pytest.raises(ValueError, match="site 'coin' is discrete"):
        le.Posterior.from_numpyro(lambda: sample("coin", dist.Bernoulli(0.5)))


def test_names_with_slashes_are_sampled_stored_and_given_to_predictive(tmp_path):
    def model(y=None):
        with handlers.scope(prefix="lab"):
            mean_of(y)

    posterior = le.Posterior.from_numpyro(model, X)
    le.sample(posterior, output=tmp_path, draws=2000, coords={"lab/lab": list("abc")}, **OPTIONS)
    result = le.io.read_result(tmp_path / "posterior.nc")
    draws = le.analysis.posterior_draws(result)
    assert set(draws) == {"lab/mu", "lab/shifted"}
    assert_follows(draws["lab/mu"], stats.norm(MEAN, SD))
    assert abs(Predictive(model, draws, batch_ndims=2)(KEY)["lab/y"].mean() - MEAN) < 0.02
    assert abs(le.evidence(posterior, result, key=KEY).log_evidence - EVIDENCE) < 0.02
    le.analysis.write_report(result, tmp_path / "page.html", likelihood=posterior.likelihood)


@pytest.mark.parametrize(
    ("law", "expected"),
    [
        (lambda before: dist.Uniform(2, 3), stats.truncnorm(-1, 1, 2.5, 0.5)),
        (lambda before: dist.TruncatedNormal(2.5, 0.5, low=2.5), stats.halfnorm(2.5, 0.5**1.5)),
        (lambda before: dist.Uniform(2, 3 + before), None),
    ],
)
def test_bounded_sites_within_a_scan(law, expected):
    def model():
        def step(before, now):
            state = sample("state", law(before))
            sample("y", dist.Normal(state, 0.5), obs=now)
            return state, None

        scan(step, 0.0, np.array([2.5, 2.5] if expected is None else [2.5] * 30))

    result = le.sample(le.Posterior.from_numpyro(model), draws=2500, **OPTIONS)
    states = result["posterior"]["state"].values
    assert_close(result["log_likelihood"]["y"].values, stats.norm.logpdf(2.5, states, 0.5))
    assert list(result["log_likelihood"].data_vars) == ["y"]
    if expected is None:  # The second state's prior is wider, the greater the first is.
        x = np.linspace(2, 3, 1001)
        density = stats.norm.pdf(x, 2.5, 0.5) * (stats.norm.cdf(1 + 2 * x) - stats.norm.cdf(-1))
        expected = stats.rv_histogram(((density / (1 + x))[1:], x), density=True)
    assert_follows(states[..., 0], expected)


@pytest.mark.parametrize("nights", [9, 11])
def test_each_observation_in_two_plates_has_its_term(nights, tmp_path):
    y = np.random.default_rng(0).normal(size=(10, nights))
    is_seen = y < 1

    def model():
        mu = sample("mu", dist.Normal())
        with plate("trap", 10, dim=-2), plate("night", nights, dim=-1):
            sample("all", dist.Normal(mu), obs=y)
            with handlers.mask(mask=is_seen):
                sample("some", dist.Normal(mu), obs=np.where(is_seen, y, np.nan))
        sample("one", dist.Normal(mu), obs=0.3)

    posterior, traps = le.Posterior.from_numpyro(model), list("abcdefghij")
    result = le.sample(posterior, draws=300, coords={"trap": traps}, output=tmp_path, **OPTIONS)
    stored, mu = le.io.read_result(tmp_path / "posterior.nc"), result["posterior"]["mu"].values
    terms, observed = stored["log_likelihood"], stored["observed_data"]
    assert terms["all"].dims == ("chain", "draw", "trap", "night")
    assert_close(terms["all"].values, stats.norm.logpdf(y, mu[..., None, None]))
    assert_close(terms["some"].values, stats.norm.logpdf(y[is_seen], mu[..., None]))
    assert_close(terms["one"].values, stats.norm.logpdf(0.3, mu))
    assert_close(observed["all"].sel(trap="b").values, y[1])
    assert_close(observed["some"].sel(some_by_trap_and_night="a, 1").values, y[0, 1])
    le.analysis.write_report(stored, tmp_path / "page.html", likelihood=posterior.likelihood)
    assert le.analysis.compare({"a": stored, "b": result})["LOO difference"].eq(0).all()


def test_missing_values_under_the_particle_sampler():
    y, is_seen = np.array([0.5, np.nan, 1.5, np.nan, 1.0]), np.array([1, 0, 1, 0, 1], bool)

    def model():
        mu = sample("mu", dist.Normal(0.0, 2.0))
        with plate("row", 5):
            sample("y", dist.Normal(mu), obs=y, obs_mask=is_seen)

    result = le.sample(le.Posterior.from_numpyro(model), sampler="smc", **OPTIONS)
    expected = stats.multivariate_normal(cov=np.eye(3) + 4).logpdf(y[is_seen])
    assert abs(result.attrs["log_evidence"] - expected) < 0.03
    imputed = result["posterior"]["y"].sel(row=1)
    assert_follows(imputed, stats.norm(3 / 3.25, (1 + 1 / 3.25) ** 0.5))
    assert result["log_likelihood"]["y_observed"]["row"].values.tolist() == [0, 2, 4]

    def flat():
        sample("y", dist.Normal(sample("mu", dist.Normal().mask(False))), obs=X)

    with pytest.raises(ValueError, match="prior of 'mu' cannot be drawn from"):
        le.sample(le.Posterior.from_numpyro(flat), sampler="smc", **OPTIONS)


@pytest.mark.parametrize("edge", [1.5, 1e4])
def test_a_model_that_is_finite_only_far_out_is_checked_too(edge):
    likelihood = normal_mean().likelihood

    def model():
        mu = sample("mu", dist.Normal(0.0, 2.0))
        numpyro.factor("wall", jnp.where((mu > edge) & (mu < edge + 1), 0.0, -jnp.inf))
        numpyro.factor("sky", 0.5 * likelihood({"mu": mu}))

    with pytest.raises(ValueError, match="differs from NumPyro's"):
        le.sample(le.Posterior.from_numpyro(model), initial={"mu": edge + 0.5}, draws=5, **OPTIONS)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("y", np.nan, "observations of the site 'y' are NaN in row 7"),
        ("y", -1, "site 'y' is not finite in row 7"),
        ("x", np.nan, "site 'y' is not finite in row 7"),
        ("group", 3, "site 'y', row 7: an array of the model's data is"),
    ],
)
def test_a_bad_value_in_the_data_is_named_by_its_site_and_row(name, value, message):
    data = {"x": X.copy(), "y": np.ones(12), "group": np.arange(12) % 3}
    data[name][7] = value

    def model(x, y, group):
        slopes = sample("slopes", dist.Normal().expand([3]))
        sample("y", dist.Poisson(jnp.exp(slopes[group] * x)), obs=y)

    with pytest.raises(ValueError, match=message):
        le.Posterior.from_numpyro(model, **data)
