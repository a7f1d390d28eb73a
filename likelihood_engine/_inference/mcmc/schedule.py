"""When the warm-up fits the geometry anew, and when it may end."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class WarmUpTuning:
    """The settings that a user does not choose. The benchmarks can change them."""

    first_window: int = 10
    """The iterations at which the first window ends. Each next end is twice as far, as in Stan."""
    last_window: float = 0.8
    """The share of the longest warm-up at which the last ends. The rest tunes the step sizes."""
    settled: int = 40
    """The iterations by which chains have reached the posterior, as a rule."""
    least_share: float = 0.08
    """Of the longest warm-up, both before it is found to be tuned and after that."""
    least_draws: int = 150
    """In a window that shows the chains to be tuned."""
    most_r_hat: float = 1.3
    """Of any coordinate, within such a window."""
    small_misfit: float = 1.2
    """Below this the posterior counts as normal. And a fit that gains a smaller factor is tuned."""
    wary_accept: float = 0.99
    """The acceptance rate for chains that diverge though they are tuned, as Stan advises."""
    ends_early: bool = True
    has_rules_for_a_normal: bool = True
    uses_curvature: bool = True
    cuts_trajectories: bool = True
    heeds_divergences: bool = True


@dataclasses.dataclass(frozen=True)
class Schedule:
    longest: int
    """The user's ``warmup``."""
    tuning: WarmUpTuning

    @property
    def window_ends(self) -> list[int]:
        last = int(self.tuning.last_window * self.longest)
        if last < self.tuning.first_window:
            return []
        # The last window takes in what would be too short to be one.
        count = round(math.log2(last / self.tuning.first_window))
        return [self.tuning.first_window * 2**number for number in range(count)] + [last]

    def window_start(self, end: int) -> int:
        """The first window leaves out the chains' fall from their starting points."""
        return max((earlier for earlier in self.window_ends if earlier < end), default=end // 2)

    def max_depth(self, iteration: int) -> int:
        """Of a trajectory before the last window. Its steps about double with each, as they do."""
        return min(end for end in self.window_ends if end > iteration).bit_length()

    @property
    def first_settled(self) -> int:
        """The end of the first window by which chains have reached the posterior, as a rule."""
        settled = [end for end in self.window_ends if end >= self.tuning.settled]
        return min(settled, default=max(self.window_ends, default=0))

    def is_normal(self, misfit: float) -> bool:
        return self.tuning.has_rules_for_a_normal and misfit < self.tuning.small_misfit

    def early_end(self, end: int, values: np.ndarray, gain: float, is_normal: bool) -> int | None:
        """If that window shows the chains to be tuned, when their step sizes will be too.

        Args:
            values: The window's ``(draws, chains, ...)``, each of which has to mix well within it.
            gain: How many times better the new geometry fits the window than the old one.
            is_normal: Whether the old one made it a standard normal. More draws could add nothing.
        """
        tuning = self.tuning
        length, chains = values.shape[:2]
        least = max(tuning.settled, int(tuning.least_share * self.longest))
        if end < least or (length * chains < tuning.least_draws and not is_normal):
            return None
        halves = np.concatenate(np.split(values[length % 2 :], 2), axis=1)
        within = halves.var(axis=0, ddof=1).mean(axis=0)
        has_mixed = halves.var(axis=(0, 1)) < tuning.most_r_hat**2 * within
        if tuning.ends_early and gain < tuning.small_misfit and has_mixed.all():
            return min(end + least, self.longest)
        return None
