from jax.scipy.stats import beta


def model(params, sample):
    return beta.logpdf(sample["eccentricity"], params["a"], params["b"])
