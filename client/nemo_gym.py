"""A resources server for NeMo Gym. See docs/trainers/nemo-gym.md."""

from typing import Any, ClassVar

from nemo_gym import base_resources_server as gym  # type: ignore[import-not-found]
from nemo_gym.judge import JudgeError  # type: ignore[import-not-found]

from rubricd.client.reward.errors import RewardMaskedError
from rubricd.client.reward.reward_client import RewardClient
from rubricd.client.reward.tasks import Step, parse_task
from rubricd.client.reward.tokenizer_text import replace_media
from rubricd.rubrics.rollouts import normalize_response
from rubricd.rubrics.rows import Row, merge_rows, parse_label


class RubricServerConfig(gym.BaseResourcesServerConfig):  # type: ignore[misc]
    REVERIFY_MODE: ClassVar[Any] = gym.ReverifyMode.STATELESS

    # The arguments of `RewardClient`. Pydantic copies the default.
    rubricd: dict[str, Any] = {}  # noqa: RUF012


class RubricVerifyRequest(gym.BaseVerifyRequest):  # type: ignore[misc]
    model_config: ClassVar[Any] = {"extra": "allow"}  # the row's columns


class RubricVerifyResponse(gym.BaseVerifyResponse):  # type: ignore[misc]
    model_config: ClassVar[Any] = {"extra": "allow"}  # the row's columns and the metrics


class RubricResourcesServer(gym.SimpleResourcesServer):  # type: ignore[misc]
    """Call `run_webserver()` in the server's entry point, or subclass it to add tools."""

    ray_enabled: ClassVar[bool] = False
    config: RubricServerConfig
    _client: RewardClient

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._client = RewardClient(**self.config.rubricd)
        self._client.config.require_thinking()

    async def verify(self, body: RubricVerifyRequest) -> RubricVerifyResponse:
        fields, row = body.model_dump(), _build_row(body)
        if not self._client.matches_row_filter(row):
            fields["reward"] = await self._client.call_fallback(body)
            return RubricVerifyResponse(**fields)
        output = _convert_items(body.response.model_dump(mode="json")["output"])
        answer = self._client.extract_answer(list(map(replace_media, output)) or "")
        [reward] = await self._client.score_answers(parse_task(row), [answer], Step())
        try:
            fields |= {"reward": reward.score, **reward.metrics}
        except RewardMaskedError as error:
            raise JudgeError(str(error)) from error  # Gym replies with `mask_sample`
        fields |= {"rubric_status": reward.result.status, "rubric_key": reward.result.rubric_key}
        return RubricVerifyResponse(**fields)


def _build_row(body: Any) -> Row:
    """The row's columns, with the prompt that the policy received."""
    request = body.responses_create_params.model_dump(mode="json", exclude_none=True)
    prompt = request["input"]
    columns = {
        "prompt": prompt if isinstance(prompt, str) else _convert_items(prompt),
        "system": request.get("instructions"),
        "tools": request.get("tools"),
    }
    extra = body.model_extra
    return merge_rows(parse_label(extra.get("verifier_metadata")), extra, columns)


def _convert_items(items: list[Any]) -> list[Row]:
    """Converts the Responses API's items to chat messages, without items that have no text."""
    turns = (turn for turn in normalize_response(items) if "role" in turn)
    return [{**turn, "content": turn.get("content") or ""} for turn in turns]
