"""24 models of posteriordb (Magnusson et al., 2024), as a user of NumPyro would write them.

Each takes its data set as a dict of arrays and numbers. Indices in the data count from 1.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import deterministic, factor, plate, sample
from numpyro import distributions as dist
from numpyro.distributions import constraints


def _flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def _regression(outcome, *covariates, sigma=None):
    design = np.column_stack([np.ones(len(outcome)), *covariates])
    beta = _flat("beta", shape=design.shape[1:])
    sigma = sample("sigma", sigma) if sigma else _flat("sigma", constraints.positive)
    with plate("row", len(outcome)):
        sample("outcome", dist.Normal(design @ beta, sigma), obs=outcome)


def _hidden_markov(transitions, log_emissions):
    """The forward algorithm, from a flat first state."""

    def step(forward, emitted):
        return jax.nn.logsumexp(forward[:, None] + jnp.log(transitions), axis=0) + emitted, None

    forward, _ = jax.lax.scan(step, log_emissions[0], log_emissions[1:])
    factor("sequence", jax.nn.logsumexp(forward))


def _ordered_pair(name, support, prior):
    pair = _flat(name, support, (2,))
    factor(f"prior of {name}", prior.log_prob(pair).sum())
    return pair


def _squared_exponential(x, alpha, rho):
    return alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)


def glmm_poisson(data):
    alpha = sample("alpha", dist.Uniform(-20, 20))
    beta = sample("beta", dist.Uniform(-10, 10).expand([3]))
    sigma = sample("sigma", dist.Uniform(0, 5))
    trend = alpha + data["year"][:, None] ** np.arange(1, 4) @ beta
    with plate("year", data["n"]):
        eps = sample("eps", dist.Normal(0, sigma))
        sample("count", dist.Poisson(jnp.exp(trend + eps)), obs=data["C"])


def ark(data):
    y, order = data["y"], data["K"]
    lagged = np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)])
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(0, 10).expand([order]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(alpha + lagged @ beta, sigma), obs=y[order:])


def arma(data):
    mu = sample("mu", dist.Normal(0, 10))
    phi = sample("phi", dist.Normal(0, 2))
    theta = sample("theta", dist.Normal(0, 2))
    sigma = sample("sigma", dist.HalfCauchy(2.5))

    def step(before, y):
        error = y - (mu + phi * before[0] + theta * before[1])
        return (y, error), error

    _, errors = jax.lax.scan(step, (mu, jnp.zeros(())), data["y"])
    factor("errors", dist.Normal(0, sigma).log_prob(errors).sum())


def hmm_drive(data):
    rows = [sample(f"theta{k + 1}", dist.Dirichlet(1.0 * data["alpha"][k])) for k in range(2)]
    prior = dist.Normal(np.array([0.0, 3.0]), 1)
    phi = _ordered_pair("phi", constraints.positive_ordered_vector, prior)
    rate = _ordered_pair("lambda", constraints.positive_ordered_vector, prior)
    of_speed = dist.Exponential(phi).log_prob(data["u"][:, None])
    _hidden_markov(jnp.stack(rows), of_speed + dist.Exponential(rate).log_prob(data["v"][:, None]))


def diamonds(data):
    centred = data["X"][:, 1:] - data["X"][:, 1:].mean(axis=0)
    b = sample("b", dist.Normal(0, 1).expand([centred.shape[1]]))
    intercept = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("Y", dist.Normal(intercept + centred @ b, sigma), obs=data["Y"])


def dugongs(data):
    alpha = sample("alpha", dist.Normal(0, 1000))
    beta = sample("beta", dist.Normal(0, 1000))
    decay = sample("lambda", dist.Uniform(0.5, 1))
    tau = sample("tau", dist.Gamma(1e-4, 1e-4))
    sample("Y", dist.Normal(alpha - beta * decay ** data["x"], tau**-0.5), obs=data["Y"])


def earnings(data):
    _regression(data["earn"], data["height"])


def eight_schools(data):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    with plate("school", data["J"]):
        theta = deterministic("theta", mu + tau * sample("theta_trans", dist.Normal(0, 1)))
        sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def garch(data):
    mu = _flat("mu")
    alpha0 = _flat("alpha0", constraints.positive)
    alpha1 = sample("alpha1", dist.Uniform(0, 1))
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))
    factor("flat on the triangle", jnp.log1p(-alpha1))

    def step(variance, y):
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    _, variances = jax.lax.scan(step, jnp.asarray(data["sigma1"] ** 2), data["y"])
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=data["y"])


def gp_pois_regr(data):
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    f_tilde = sample("f_tilde", dist.Normal(0, 1).expand([data["N"]]))
    covariance = _squared_exponential(data["x"], alpha, rho) + 1e-10 * np.eye(data["N"])
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ f_tilde)
    sample("k", dist.Poisson(jnp.exp(f)), obs=data["k"])


def gp_regr(data):
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    sigma = sample("sigma", dist.HalfNormal(1))
    covariance = _squared_exponential(data["x"], alpha, rho) + sigma * np.eye(data["N"])
    sample("y", dist.MultivariateNormal(np.zeros(data["N"]), covariance), obs=data["y"])


def hmm_example(data):
    rows = [sample(f"theta{k + 1}", dist.Dirichlet(np.ones(2))) for k in range(2)]
    prior = dist.Normal(np.array([3.0, 10.0]), 1)
    mu = _ordered_pair("mu", constraints.positive_ordered_vector, prior)
    _hidden_markov(jnp.stack(rows), dist.Normal(mu, 1).log_prob(data["y"][:, None]))


def lotka_volterra(data):
    means = np.array([1, 0.05, 1, 0.05])
    theta = sample("theta", dist.TruncatedNormal(means, np.array([0.5, 0.05, 0.5, 0.05]), low=0))
    z_init = sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = sample("sigma", dist.LogNormal(-1, 1).expand([2]))

    def growth(log_z):
        prey, predators = jnp.exp(log_z)
        return jnp.stack([theta[0] - theta[1] * predators, theta[3] * prey - theta[2]])

    def runge_kutta(log_z, span):
        first = growth(log_z)
        second = growth(log_z + span / 2 * first)
        third = growth(log_z + span / 2 * second)
        fourth = growth(log_z + span * third)
        log_z = log_z + span / 6 * (first + 2 * second + 2 * third + fourth)
        return log_z, log_z

    steps = 4  # For each year. Near the posterior that is exact to 1e-4.
    spans = np.repeat(np.diff(data["ts"], prepend=0) / steps, steps)
    _, log_z = jax.lax.scan(runge_kutta, jnp.log(z_init), spans)
    sample("y_init", dist.LogNormal(jnp.log(z_init), sigma), obs=data["y_init"])
    sample("y", dist.LogNormal(log_z[steps - 1 :: steps], sigma), obs=data["y"])


def irt_2pl(data):
    sigma_theta = sample("sigma_theta", dist.HalfCauchy(2))
    sigma_a = sample("sigma_a", dist.HalfCauchy(2))
    sigma_b = sample("sigma_b", dist.HalfCauchy(2))
    mu_b = sample("mu_b", dist.Normal(0, 5))
    theta = sample("theta", dist.Normal(0, sigma_theta).expand([data["J"]]))
    a = sample("a", dist.LogNormal(0, sigma_a).expand([data["I"]]))
    b = sample("b", dist.Normal(mu_b, sigma_b).expand([data["I"]]))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=data["y"])


def kidiq(data):
    school, iq = data["mom_hs"], data["mom_iq"]
    _regression(data["kid_score"], school, iq, school * iq, sigma=dist.HalfCauchy(2.5))


def kilpisjarvi(data):
    alpha = sample("alpha", dist.Normal(data["pmualpha"], data["psalpha"]))
    beta = sample("beta", dist.Normal(data["pmubeta"], data["psbeta"]))
    sigma = _flat("sigma", constraints.positive)
    sample("y", dist.Normal(alpha + beta * data["x"], sigma), obs=data["y"])


def gauss_mix(data):
    mu = _ordered_pair("mu", constraints.ordered_vector, dist.Normal(0, 2))
    sigma = sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = sample("theta", dist.Beta(5, 5))
    mixing = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(mixing, dist.Normal(mu, sigma)), obs=data["y"])


def lsat(data):
    responses = np.repeat(data["response"], np.diff(data["culm"], prepend=0), axis=0)
    alpha = sample("alpha", dist.Normal(0, 100).expand([data["T"]]))
    theta = sample("theta", dist.Normal(0, 1).expand([data["N"]]))
    beta = sample("beta", dist.HalfNormal(100))
    sample("r", dist.Bernoulli(logits=beta * theta[:, None] - alpha), obs=responses)


def mesquite(data):
    names = "diam1", "diam2", "canopy_height", "total_height", "density", "group"
    _regression(data["weight"], *(data[name] for name in names))


def nes(data):
    ages = [data["age_discrete"] == group for group in (2, 3, 4)]
    rest = [data[name] for name in ("educ1", "gender", "income")]
    _regression(data["partyid7"], data["real_ideo"], data["race_adj"], *ages, *rest)


def radon(data):
    sigma_y = sample("sigma_y", dist.HalfNormal(1))
    sigma_alpha = sample("sigma_alpha", dist.HalfNormal(1))
    sigma_beta = sample("sigma_beta", dist.HalfNormal(1))
    mu_alpha = sample("mu_alpha", dist.Normal(0, 10))
    mu_beta = sample("mu_beta", dist.Normal(0, 10))
    with plate("county", data["J"]):
        alpha = sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
        beta = sample("beta", dist.Normal(mu_beta, sigma_beta))
    county = data["county_idx"] - 1
    mean = alpha[county] + data["floor_measure"] * beta[county]
    sample("log_radon", dist.Normal(mean, sigma_y), obs=data["log_radon"])


def rats(data):
    mu_alpha = sample("mu_alpha", dist.Normal(0, 100))
    mu_beta = sample("mu_beta", dist.Normal(0, 100))
    sigma_y = _flat("sigma_y", constraints.positive)
    sigma_alpha = _flat("sigma_alpha", constraints.positive)
    sigma_beta = _flat("sigma_beta", constraints.positive)
    with plate("rat", data["N"]):
        alpha = sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
        beta = sample("beta", dist.Normal(mu_beta, sigma_beta))
    rat = data["rat"] - 1
    mean = alpha[rat] + beta[rat] * (data["x"] - data["xbar"])
    sample("y", dist.Normal(mean, sigma_y), obs=data["y"])


def blr(data):
    beta = sample("beta", dist.Normal(0, 10).expand([data["D"]]))
    sigma = sample("sigma", dist.HalfNormal(10))
    sample("y", dist.Normal(data["X"] @ beta, sigma), obs=data["y"])


def seeds(data):
    design = np.column_stack([np.ones(data["I"]), data["x1"], data["x2"], data["x1"] * data["x2"]])
    alpha = sample("alpha", dist.Normal(0, 1000).expand([4]))
    tau = sample("tau", dist.Gamma(1e-3, 1e-3))
    with plate("plate", data["I"]):
        b = sample("b", dist.Normal(0, tau**-0.5))
        sample("n", dist.Binomial(data["N"], logits=design @ alpha + b), obs=data["n"])
