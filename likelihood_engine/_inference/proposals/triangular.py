"""A Knothe-Rosenblatt map that straightens funnels and curves (Marzouk et al., 2016).

Each coordinate loses its mean and its width given the earlier ones. The mean and the log of the
width are sums of a few curves that go on as straight lines. So from a funnel's mouth the map knows
its neck, where there are no draws yet. For a hierarchical model it finds the non-centred form.
"""

from typing import Any, NamedTuple

import numpy as np

from .maps import DEGREES

_HEAVY_TAILED = 3
_KNOTS = np.array([-1.2, 0.0, 1.2])
FEATURES = 1 + len(_KNOTS)
_STEPS, _MOST_ADMITTED = 6, 5
_SIGNIFICANT = 12.0
"""A chi-squared of one degree of freedom, which noise passes once in 2,000 times."""
_CLEAR_LEAD = 0.3
_HANDICAP = 0.8
"""That of a curve against a straight line, which is the safer guess beyond the draws."""
_BEYOND_THE_DRAWS = np.array([-5.0, 0.5])
"""How much narrower and wider than any draw's a width may be, in the log."""
_SOFTENING, _MEAN_OF_A_SIZE, _SLOPE_OF_A_SIZE = 0.5, 0.1579, 0.5280
"""The mean of ``log(|e| + 0.5)`` for a standard normal, and its slope in the log of the width."""


class TriangularMap(NamedTuple):
    """A ``Map``."""

    order: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    """These two standardise the coordinates, once they are in that order."""
    coefficients: np.ndarray
    """For each coordinate, those of its centre, its log width and its pull. They multiply
    ``features_of``. Its mean is the centre plus the pull times the squared width, as it is where a
    normal prior of varying width meets a normal likelihood."""
    bounds: np.ndarray
    """Of each log width."""

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return ((x[:, self.order] - self.centre) / self.spread).T

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = self.standardised(x)
        centres, log_widths, pulls = self.coefficients.swapaxes(0, 1) @ features_of(u)
        widths = np.exp(log_widths := np.clip(log_widths, self.bounds[:, :1], self.bounds[:, 1:]))
        log_jacobian = -log_widths.sum(axis=0) - np.log(self.spread).sum()
        return (u - centres) / widths - pulls * widths, log_jacobian

    def inverse(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = np.ones((1 + FEATURES * len(z), z.shape[1]))
        log_jacobian = np.full(z.shape[1], -np.log(self.spread).sum())
        for index, (coefficients, bounds) in enumerate(zip(self.coefficients, self.bounds)):
            known = 1 + FEATURES * index
            centre, log_width, pull = coefficients[:, :known] @ features[:known]
            log_jacobian -= (log_width := np.clip(log_width, *bounds))
            u = centre + np.exp(log_width) * (z[index] + np.exp(log_width) * pull)
            features[known : known + FEATURES] = features_of(u[None])[1:]
        x = features[1::FEATURES].T * self.spread + self.centre
        return x[:, np.argsort(self.order)], log_jacobian

    @property
    def influences(self) -> np.ndarray:
        """For each coordinate of an image, how many widths depend on it."""
        by_coordinate = self.coefficients[:, 1, 1:].reshape(len(self.order), -1, FEATURES)
        return by_coordinate.any(axis=2).sum(axis=0)

    @property
    def degrees(self) -> np.ndarray:
        """A coordinate that sets several widths may have a long tail, such as a scale's log has."""
        return np.where(self.influences > 1, _HEAVY_TAILED, DEGREES)

    @property
    def breadth(self) -> float:
        return 0.0

    @classmethod
    def fitted(cls, x: np.ndarray, weights: np.ndarray) -> "TriangularMap":
        """To points whose weights add up to the number of independent draws that they are worth."""
        independent = weights.sum()
        weights = weights / weights.sum()
        size = x.shape[1]
        centre = weights @ x
        spread = np.sqrt(weights @ (x - centre) ** 2) + 1e-12 * np.abs(centre) + 1e-150
        u = ((x - centre) / spread).T
        order = _causes_first(u, weights)
        features = features_of(u := np.ascontiguousarray(u[order]))
        products = (features * weights) @ features.T
        coefficients = np.zeros((size, 3, len(features)))
        bounds = np.zeros((size, 2))
        for index in range(size):
            known = 1 + FEATURES * index
            earlier = _Regression(features[:known], products[:known, :known], weights, independent)
            coefficients[index, :2, :known], bounds[index] = _conditional(u[index], earlier)
        return cls(order, centre[order], spread[order], coefficients, bounds + _BEYOND_THE_DRAWS)


def features_of(u: np.ndarray) -> np.ndarray:
    """A row of ones, and then for each row of ``u`` itself and a hyperbola about each knot."""
    curves = np.sqrt(1 + (u[:, None] - _KNOTS[:, None]) ** 2)
    rows = np.concatenate([u[:, None], curves], axis=1).reshape(FEATURES * len(u), u.shape[1])
    return np.concatenate([np.ones_like(rows[:1]), rows])


def _sizes(residuals: np.ndarray) -> np.ndarray:
    """How much too small the log width seems from each. Unlike a square, this is never wild."""
    return (np.log(np.abs(residuals) + _SOFTENING) - _MEAN_OF_A_SIZE) / _SLOPE_OF_A_SIZE


def solution(products: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return np.linalg.solve(products + np.diag(1e-10 * np.diag(products) + 1e-300), moments)


def pruned(terms: np.ndarray, covariance: np.ndarray, doubtful: np.ndarray, least: float) -> Any:
    """Least-squares coefficients, with the weakest of the doubtful ones set to zero in turn."""
    rest = list(doubtful)
    while rest and (gains := terms[rest] ** 2 / covariance[rest, rest]).min() < least:
        weakest = rest.pop(np.argmin(gains))
        slopes = covariance[weakest] / covariance[weakest, weakest]
        terms = terms - slopes * terms[weakest]
        covariance = covariance - np.outer(slopes, covariance[weakest])
        covariance[weakest] = covariance[:, weakest] = terms[weakest] = 0
    return terms


def _causes_first(u: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A coordinate comes first if it tells unusually much of the others' means and widths."""

    def centred(rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ weights)[..., None]

    def standard(rows: np.ndarray) -> np.ndarray:
        return centred(rows) / (np.sqrt(centred(rows) ** 2 @ weights)[:, None] + 1e-300)

    # Each coordinate's features are made uncorrelated, with the straight line first.
    features = centred(features_of(u)[1:].reshape(len(u), FEATURES, -1))
    covariances = (features * weights) @ features.swapaxes(1, 2) + 1e-9 * np.eye(FEATURES)
    tests = np.linalg.inv(np.linalg.cholesky(covariances)) @ features * weights
    residuals = standard(solution((u * weights) @ u.T, u))
    of_means = np.sum((tests[:, 1:] @ residuals.T) ** 2, axis=1)
    of_widths = np.sum((tests @ standard(_sizes(residuals)).T) ** 2, axis=1)
    gains = of_widths - np.log1p(-np.minimum(of_means, 0.9999)) / 2
    # The others keep their order, in which a prior has its hyperparameters first.
    np.fill_diagonal(gains, 0)
    leads = (gains - gains.T / 2).sum(axis=1)
    leads -= np.median(leads)
    return np.argsort(-leads * (leads > _CLEAR_LEAD * max(leads.max(), 0.03)), kind="stable")


class _Regression(NamedTuple):
    """Weighted least squares on some of the features."""

    features: np.ndarray
    products: np.ndarray
    """The weighted mean of the product of each two."""
    weights: np.ndarray
    independent: float

    def solve(
        self, which: np.ndarray, values: np.ndarray, precisions: Any = 1.0, least: float = 0.0
    ) -> np.ndarray:
        """A coefficient for every feature. It is zero if its chi-squared is below ``least``."""
        used = self.features[which]
        coefficients = np.zeros(len(which))
        weighted = used * (self.weights * precisions)
        covariance = solution(weighted @ used.T, np.eye(len(used)))
        terms = covariance @ (weighted @ values)
        noise = self.weights @ (precisions * (values - terms @ used) ** 2) / self.independent
        coefficients[which] = pruned(terms, covariance, np.arange(1, len(used)), least * noise)
        return coefficients

    def widened(self, which: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Those features, and such others as explain much of the rest, by forward selection."""
        which, is_line = which.copy(), np.arange(len(which)) % FEATURES == 1
        moments = self.features @ (self.weights * values)
        squares = self.weights @ values**2
        for _ in range(_MOST_ADMITTED):
            rows = self.products[which]
            solved = solution(rows[:, which], np.column_stack([rows, moments[which]]))
            novelty = np.diag(self.products) - np.sum(solved[:, :-1] * rows, axis=0)
            gains = (moments - solved[:, -1] @ rows) ** 2 / np.maximum(novelty, 1e-6) * ~which
            best = np.argmax(gains * np.where(is_line, 1, _HANDICAP))
            rest = max(squares - solved[:, -1] @ moments[which], 1e-24)
            if not self.independent * gains[best] > _SIGNIFICANT * rest:
                break
            which[[best, best - (best - 1) % FEATURES]] = True  # A curve comes with its line.
        return which


def _conditional(u: np.ndarray, regression: _Regression) -> tuple[np.ndarray, np.ndarray]:
    """One coordinate's coefficients, and the range of its log width.

    The mean and the width are fitted in turns, each given the other.
    """
    features = regression.features
    weights = regression.weights
    places = np.arange(len(features))
    log_width = np.zeros(len(u))
    in_mean = (places == 0) | (places % FEATURES == 1)

    def misfit() -> float:
        return np.log(weights @ (offsets * np.exp(-log_width)) ** 2 + 1e-24) / 2

    for _ in range(_STEPS):
        of_mean = regression.solve(in_mean, u, np.exp(-2 * log_width), _SIGNIFICANT)
        offsets = u - of_mean @ features
        log_width += misfit()
        residuals = offsets * np.exp(-log_width)
        in_mean = regression.widened(in_mean, residuals)
        guesses = log_width + _sizes(residuals)
        # The first guesses fall short in a funnel's neck, so the features are chosen afresh.
        of_width = regression.solve(regression.widened(places == 0, guesses), guesses)
        log_width = of_width @ features
    of_width[0] += (rest := misfit())
    return np.stack([of_mean, of_width]), np.array([log_width.min(), log_width.max()]) + rest
