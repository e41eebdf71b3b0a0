"""Statistics of the recent groups of rollouts, for the Prometheus gauges.

A group's rollouts arrive in any number of requests, and nothing marks its last one. The gauges
therefore cover a sliding window of groups, each of which is a few running sums.
"""

import math
import time
from collections.abc import Callable
from statistics import fmean

import cachetools

MAX_GROUP_COUNT = 4096
WINDOW_SECONDS = 900.0
# Rewards that are closer than this are equal.
REWARD_TOLERANCE = 1e-9


class GroupMoments:
    """The range of a group's rewards, and Welford's running moments of its scored responses."""

    def __init__(self) -> None:
        self.reward_count = self.scored_count = 0
        self.min_reward, self.max_reward = math.inf, -math.inf
        self.mean_reward = self.mean_length = 0.0
        self.reward_squares = self.length_squares = self.cross_products = 0.0

    def add_reward(self, reward: float, length: int | None) -> None:
        self.reward_count += 1
        self.min_reward = min(self.min_reward, reward)
        self.max_reward = max(self.max_reward, reward)
        if length is None:
            return
        self.scored_count += 1
        reward_delta, length_delta = reward - self.mean_reward, length - self.mean_length
        self.mean_reward += reward_delta / self.scored_count
        self.mean_length += length_delta / self.scored_count
        self.reward_squares += reward_delta * (reward - self.mean_reward)
        self.length_squares += length_delta * (length - self.mean_length)
        self.cross_products += reward_delta * (length - self.mean_length)


class LiveSignals:
    def __init__(self, timer: Callable[[], float] = time.monotonic) -> None:
        self._groups: cachetools.TTLCache[str, GroupMoments] = cachetools.TTLCache(
            MAX_GROUP_COUNT, WINDOW_SECONDS, timer
        )

    def add_reward(self, group_key: str, reward: float, length: int | None) -> None:
        """`length` is None for an unscorable response, whose reward says nothing about length."""
        if (group := self._groups.get(group_key)) is None:
            group = self._groups[group_key] = GroupMoments()
        group.add_reward(reward, length)

    def compute_zero_variance_share(self) -> float:
        """Returns NaN if no group has two rewards."""
        return _compute_mean(
            [
                group.max_reward - group.min_reward < REWARD_TOLERANCE
                for group in self._list_groups()
                if group.reward_count > 1
            ]
        )

    def compute_length_correlation(self) -> float:
        """Returns the mean of Pearson's r over the groups in which it is defined, or NaN."""
        return _compute_mean(
            [
                group.cross_products / math.sqrt(group.reward_squares * group.length_squares)
                for group in self._list_groups()
                if group.reward_squares > REWARD_TOLERANCE**2 and group.length_squares > 0
            ]
        )

    def _list_groups(self) -> list[GroupMoments]:
        with self._groups.timer:  # freezes the time, so that no group expires during the loop
            return list(self._groups.values())


def _compute_mean(values: list[float]) -> float:
    return fmean(values) if values else math.nan
