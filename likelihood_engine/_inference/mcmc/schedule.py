"""When the warm-up fits the geometry anew, and when it may end."""

import numpy as np

_WINDOWS = (0.02, 0.04, 0.08, 0.16, 0.3, 0.5, 0.8)
"""The shares of the longest warm-up at which a window ends."""
_SHORTEST_WINDOW, _SETTLED, _LAST_STRETCH = 10, 40, 30
_LEAST_SHARE, _LEAST_DRAWS = 0.08, 150
_MOST_GAIN, _MOST_R_HAT = 1.25, 1.3


def window_ends(warmup: int) -> list[int]:
    ends = {int(share * warmup) for share in _WINDOWS}
    return sorted(end for end in ends if end >= _SHORTEST_WINDOW)


def window_start(warmup: int, end: int) -> int:
    """The first window leaves out the chains' fall from their starting points."""
    return max([end // 3, *(earlier for earlier in window_ends(warmup) if earlier < end)])


def first_settled(warmup: int) -> int:
    """The end of the first window by which chains have reached the posterior, as a rule."""
    ends = window_ends(warmup)
    return min((end for end in ends if end >= _SETTLED), default=max(ends, default=0))


def early_end(
    warmup: int, end: int, values: np.ndarray, gain: float, is_normal: bool
) -> int | None:
    """If that window shows the chains to be tuned, when their step sizes will be too.

    Args:
        values: The window's ``(draws, chains, ...)``, each of which has to mix well within it.
        gain: How many times better the new geometry fits the window than the old one.
        is_normal: Whether the old one made it a standard normal. More draws could then add nothing.
    """
    length, chains = values.shape[:2]
    if end < max(_SETTLED, int(_LEAST_SHARE * warmup)) or (
        length * chains < _LEAST_DRAWS and not is_normal
    ):
        return None
    halves = np.concatenate(np.split(values[length % 2 :], 2), axis=1)
    has_mixed = halves.var(axis=(0, 1)) < _MOST_R_HAT**2 * halves.var(axis=0, ddof=1).mean(axis=0)
    if gain < _MOST_GAIN and has_mixed.all():
        return min(end + max(_LAST_STRETCH, int(_LEAST_SHARE * warmup)), warmup)
    return None
