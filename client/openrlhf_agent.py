"""OpenRLHF's single-turn executor, without the 32 threads that limit its reward calls."""

from typing import Any

from openrlhf.utils.agent import SingleTurnAgentExecutor  # type: ignore[import-not-found]

from rubricd.client.openrlhf import RubricReward
from rubricd.client.reward.errors import HookError
from rubricd.client.reward.hook_checks import require_attributes

require_attributes(SingleTurnAgentExecutor, "execute", "_fetch_rewards_via_func")


class AgentExecutor(SingleTurnAgentExecutor):  # type: ignore[misc]
    """Import it into the file that `--train.agent_func_path` names."""

    def __init__(self, **settings: Any) -> None:
        super().__init__("rubricd")  # with no endpoint, OpenRLHF asks for no reward
        self.reward_func = RubricReward(**settings)

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        output = await super().execute(*args, **kwargs)
        if output.get("reward") is None:
            raise HookError("SingleTurnAgentExecutor.execute returned a rollout with no reward")
        return output

    async def _fetch_rewards_via_func(self, *lists: Any) -> list[dict[str, Any]]:
        return [await self.reward_func.call_async(*lists)]
