"""The public API for trainers: the clients, and one plug-in for each trainer."""

from rubricd.client.async_client import AsyncClient
from rubricd.client.reward.errors import RewardMaskedError, TrainingAbortError
from rubricd.client.reward.reward_client import Reward, RewardClient
from rubricd.client.sync_client import Client
from rubricd.client.transport.channel import ServiceError
from rubricd.rubrics.results import Event, Ranking, Result, Rubric

__all__ = [
    "AsyncClient",
    "Client",
    "Event",
    "Ranking",
    "Result",
    "Reward",
    "RewardClient",
    "RewardMaskedError",
    "Rubric",
    "ServiceError",
    "TrainingAbortError",
]
