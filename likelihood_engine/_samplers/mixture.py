"""A mixture of Student-t distributions, fitted to weighted points. It is the learnt proposal."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

_EM_STEPS = 8
_MOST_COMPONENTS = 32
_CLEAR_MODES = 2.2
"""The score in ``_split`` below which points are taken to have two modes."""
_OUTPOSTS, _STANDS_OUT = 3, 2.0
_EVENING = 0.3
_CHUNK = 2**16
"""Distances are found this many numbers at a time, so that they stay in the processor's cache."""


def effective_size(weights: np.ndarray) -> float:
    """Kish's: how many equally weighted points would estimate a mean as well."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def resample(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Systematic resampling. The indices rise, so the repeats of a point are adjacent."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (random.uniform() + np.arange(count)) / count * edges[-1])


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    """The Cholesky factor of each component's scale matrix."""

    @property
    def size(self) -> int:
        return self.means.shape[1]

    @property
    def degrees(self) -> int:
        """Of freedom. With a fixed number, most draws in many dimensions would miss the shell
        in which a nearly normal target has its mass."""
        return max(10, self.size // 2)

    def distances(self, x: np.ndarray) -> np.ndarray:
        """The squared Mahalanobis distance of each point from each component."""
        inverses, centre = np.linalg.inv(self.factors), self.weights @ self.means
        offsets = np.einsum("kij,kj->ki", inverses, self.means - centre).ravel()
        matrix, parts = inverses.reshape(-1, self.size).T, []
        for chunk in np.array_split(x - centre, 1 + len(x) * self.means.size // _CHUNK):
            white = chunk @ matrix
            white -= offsets
            white = white.reshape(-1, *self.means.shape)
            parts.append(np.einsum("nki,nki->nk", white, white))
        return np.concatenate(parts)

    def log_terms(self, distances: np.ndarray) -> np.ndarray:
        """The log of each component's share of the density."""
        nu, size = self.degrees, self.size
        constant = gammaln((nu + size) / 2) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)
        volumes = np.log(np.diagonal(self.factors, axis1=1, axis2=2)).sum(axis=1)
        peaks = constant + np.log(self.weights) - volumes
        return peaks - (nu + size) / 2 * np.log1p(distances / nu)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        terms = self.log_terms(self.distances(x))
        top = terms.max(axis=1)
        return top + np.log(np.exp(terms - top[:, None]).sum(axis=1))

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        components = random.choice(len(self.weights), count, p=self.weights)
        scales = self.degrees / random.chisquare(self.degrees, count)
        return self.means[components] + self._noise(components, scales, random)

    def nudge(self, x: np.ndarray, step: float, random: np.random.Generator) -> np.ndarray:
        """A preconditioned Crank-Nicolson step, which is reversible under the mixture.

        A Student-t is a normal of random scale. This draws a component and a scale given the
        point, and then replaces a share ``step`` of the point's offset in that normal with noise.
        """
        distances = self.distances(x)
        components = np.argmax(self.log_terms(distances) + random.gumbel(size=distances.shape), 1)
        own = distances[np.arange(len(x)), components]
        scales = (self.degrees + own) / random.chisquare(self.degrees + self.size, len(x))
        means, noise = self.means[components], self._noise(components, scales, random)
        return means + np.sqrt(1 - step**2) * (x - means) + step * noise

    def _noise(
        self, components: np.ndarray, scales: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        noise = random.standard_normal((len(components), self.size)) * np.sqrt(scales)[:, None]
        for index, factor in enumerate(self.factors):
            own = np.flatnonzero(components == index)
            noise[own] = noise[own] @ factor.T
        return noise

    def widened(self, by: float) -> "Mixture":
        return self._replace(factors=by * self.factors)

    def evened(self) -> "Mixture":
        """With more weight for the small components."""
        weights = self.weights**_EVENING
        return self._replace(weights=weights / weights.sum())

    def blended(self, other: "Mixture", share: float) -> "Mixture":
        """With that share of ``other``."""
        parts = (
            self._replace(weights=(1 - share) * self.weights),
            other._replace(weights=share * other.weights),
        )
        return Mixture(*map(np.concatenate, zip(*parts)))


def fit(
    x: np.ndarray, weights: np.ndarray, independent: float, most: int = _MOST_COMPONENTS
) -> Mixture:
    """With as many components as the points call for, which are worth ``independent`` draws."""
    x, weights = x[weights > 0], weights[weights > 0] / weights.sum()
    best = _maximise(x, weights[:, None], independent)
    # A mode of few points gains less on held-out points than its covariance costs, but it is the
    # one that most needs a component. So clear modes are parted first, and without that test.
    while len(best.weights) < most:
        members = _split(x, _memberships(best, x, weights)[0], independent, _CLEAR_MODES)
        parted = refine(_maximise(x, members, independent), x, weights, independent, steps=4)
        if len(parted.weights) <= len(best.weights):
            break
        best = parted
    return grow(best, x, weights, independent, most)


def grow(
    best: Mixture,
    x: np.ndarray,
    weights: np.ndarray,
    independent: float,
    most: int = _MOST_COMPONENTS,
    patience: int = 2,
) -> Mixture:
    """Split components in two for as long as that helps on points that are held out.

    A mixture judged on the points that it was fitted to flatters itself. The last quarter is
    held out, so related points, such as the steps of one chain, must be adjacent.
    """
    weights = weights / weights.sum()
    held = np.cumsum(weights) - weights / 2 > 0.75
    if 2 * len(best.weights) > most or held.all() or not held.any():
        return best
    own, share, worth = x[~held], weights[~held] / weights[~held].sum(), 0.75 * independent
    grown = refine(best, own, share, worth, steps=2)
    best_score, misses = weights[held] @ grown.log_density(x[held]), 0
    if len(grown.weights) < len(best.weights):  # All of some mode's points are held out.
        return best
    # One split can be of no use until the next, as with four modes in a square.
    while misses < patience and 2 * len(grown.weights) <= most:
        members = _split(own, _memberships(grown, own, share)[0], worth, np.inf)
        if members.shape[1] <= len(grown.weights):
            break
        grown = refine(_maximise(own, members, worth), own, share, worth)
        score = weights[held] @ grown.log_density(x[held])
        misses = 0 if score > best_score else misses + 1
        if score > best_score:
            best, best_score = grown, score
    return refine(best, x, weights, independent, steps=4)


def refine(
    mixture: Mixture, x: np.ndarray, weights: np.ndarray, independent: float, steps: int = _EM_STEPS
) -> Mixture:
    """Steps of expectation-maximisation."""
    for _ in range(steps):
        members, distances = _memberships(mixture, x, weights / weights.sum())
        # A Student-t takes far points to come from a large scale, and so gives them less say.
        say = (mixture.degrees + mixture.size) / (mixture.degrees + distances)
        alive = members.sum(axis=0) >= min(0.2 / independent, members.sum(axis=0).max())
        mixture = _maximise(x, members[:, alive], independent, say[:, alive])
    return mixture


def with_outposts(
    mixture: Mixture, x: np.ndarray, weights: np.ndarray, log_target: np.ndarray, independent: float
) -> Mixture:
    """With a new component wherever the target stands far above the mixture.

    The target's value shows a mode from a single point, where a fit needs dozens (Raftery and
    Bao, 2010).
    """
    x, weights, log_target = (array[weights > 0] for array in (x, weights, log_target))
    distinct, copies = np.unique(x, axis=0, return_inverse=True)
    for _ in range(_OUTPOSTS):
        excess = log_target - mixture.log_density(x)
        worst = np.argmax(excess)
        if excess[worst] < np.median(excess) + _STANDS_OUT:
            break
        members = _memberships(mixture, x, weights)[0]
        around = Mixture(np.ones(1), x[[worst]], mixture.factors[[np.argmax(members[worst])]])
        nearest = np.argsort(around.distances(distinct)[:, 0])[: mixture.size + 6]
        moved = np.isin(copies, nearest)
        members = np.column_stack([members * ~moved[:, None], weights * moved])
        mixture = _maximise(x, members[:, members.sum(axis=0) > 0], independent)
        mixture = refine(mixture, x, weights, independent, steps=2)
    return mixture


def reweighted(mixture: Mixture, x: np.ndarray, weights: np.ndarray) -> Mixture:
    """The same components, each with the share of these points that belongs to it."""
    shares = np.maximum(_memberships(mixture, x, weights)[0].sum(axis=0), 1e-200)
    return mixture._replace(weights=shares / shares.sum())


def _memberships(
    mixture: Mixture, x: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's weight, shared out among the components, and its distances from them."""
    distances = mixture.distances(x)
    return weights[:, None] * softmax(mixture.log_terms(distances), axis=1), distances


def _maximise(
    x: np.ndarray, members: np.ndarray, independent: float, say: np.ndarray | float = 1.0
) -> Mixture:
    """The components that best fit their members, shrunk where those are few.

    Shrinking towards the covariance of all points would smear narrow modes that are far apart.
    So a component keeps its own widths, and borrows the correlations that the others have.
    """
    shares, pulls, size = members.sum(axis=0), members * say, x.shape[1]
    means = pulls.T @ x / pulls.sum(axis=0)[:, None]
    scatters = np.empty((len(shares), size, size))
    for index, pull in enumerate(pulls.T):
        near = np.flatnonzero(pull > 1e-4 * pull.mean())
        offsets = (x[near] - means[index]) * np.sqrt(pull[near] / shares[index])[:, None]
        scatters[index] = offsets.T @ offsets
    counts = (independent * shares)[:, None]
    variances = np.diagonal(scatters, axis1=1, axis2=2)
    pooled = shares @ variances + 1e-24 * (1 + np.abs(means).max(axis=0)) ** 2
    widths = np.sqrt(np.maximum(variances, pooled / (1 + counts) ** 2))
    outer = widths[:, :, None] * widths[:, None, :]
    correlations = scatters / outer
    correlations[:, np.arange(size), np.arange(size)] = 1
    common = _shrunk(np.tensordot(shares, correlations, 1) / shares.sum(), independent)
    trust = (counts / (counts + 2 * size))[..., None] * (len(shares) > 1)
    correlations = trust * correlations + (1 - trust) * common
    factors = widths[:, :, None] * np.linalg.cholesky(correlations)
    return Mixture(shares / shares.sum(), means, factors)


def _shrunk(correlation: np.ndarray, count: float) -> np.ndarray:
    """Towards the identity, by the share of the correlations that is noise (Schäfer and Strimmer).

    It stops short of filling in a narrow ridge, which few points suffice to show.
    """
    size, off = len(correlation), ~np.eye(len(correlation), dtype=bool)
    noise = np.sum((1 - correlation[off] ** 2) ** 2) / count
    share = noise / max(np.sum(correlation[off] ** 2), noise, 1e-300)
    narrowest = max(np.linalg.eigvalsh(correlation)[0], 0) if count > 4 * size else 1.0
    share = max(min(share, narrowest), 1e-12)
    return (1 - share) * correlation + share * np.eye(size)


def _split(x: np.ndarray, members: np.ndarray, independent: float, below: float) -> np.ndarray:
    """Cut each component across its least normal direction, if that scores ``below`` a bound."""
    halves = []
    for member in members.T:
        if independent * member.sum() < 2 * x.shape[1] + 8:
            halves.append(member)
            continue
        share = member / member.sum()
        offsets = x - share @ x
        offsets /= np.sqrt(share @ offsets**2) + 1e-300
        along = np.hstack([offsets, offsets @ np.linalg.eigh((offsets.T * share) @ offsets)[1]])
        squares = along * along
        variance = share @ squares + 1e-100
        # Kurtosis less squared skewness is 3 for a normal, and falls to 1 for two separate modes.
        score = share @ (squares * squares) / variance**2
        score -= (share @ (squares * along)) ** 2 / variance**3
        score = np.where(variance > 1e-12, score, np.inf)
        if score.min() > below - 3 / np.sqrt(independent * member.sum()):
            halves.append(member)
            continue
        line = along[:, np.argmin(score)]
        # For two modes of unequal weight, this is half way between them.
        side = line > share @ line**3 / (2 * share @ line**2)
        halves += [half for half in (member * side, member * ~side) if half.sum() > 0]
    return np.stack(halves, axis=1)


def log_mean_exp(values: np.ndarray) -> float:
    return float(logsumexp(values) - np.log(values.size))
