"""A single-turn AReaL workflow. See docs/trainers/reward-client.md."""

from areal import workflow_context
from areal.infra.workflow_executor import WorkflowContractError
from areal.workflow.rlvr import RLVRWorkflow

from rubricd.client import RewardClient, TrainingAbortError

# The settings come from RUBRICD_* variables.
client = RewardClient()


class RubricWorkflow(RLVRWorkflow):
    """Bypasses `reward_fn`, whose wrapper returns 0 after a few 15 s timeouts."""

    def __init__(self, gconfig, tokenizer, **options):
        super().__init__(None, gconfig, tokenizer, **options)

    async def _compute_rewards(self, resp, prompt_str, task_data):
        try:
            [reward] = await client.score_async(
                {**task_data, "prompt": self.data_extract_prompt_fn(task_data)},
                [self.tokenizer.decode(resp.output_tokens)],
                evaluation=workflow_context.get().is_eval,
            )
        except (TrainingAbortError, ValueError) as error:
            # AReaL logs any other exception, drops the rollout's group, and continues.
            raise WorkflowContractError(f"rubricd stopped the run: {error}") from error
        return reward.score  # raises if it is masked
