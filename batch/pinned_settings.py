"""The settings that all results of one output must share.

The keys, and the format of the values, are stored in resume files. A missing key counts as a
match, so rewording one would disable its check on existing files.
"""

from rubricd.batch.checkpoint import Checkpoint
from rubricd.batch.tasks import PendingExample, Task
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.items import GENERATOR, POINTS, TYPED
from rubricd.rubrics.results import Result

_MODEL_KEYS = {
    GENERATOR: "the rubric generator",
    TYPED: "the judge of typed rubrics",
    POINTS: "the judge of points rubrics",
}


def describe_command(task: Task) -> dict[str, str]:
    settings = {"the command": f"`{task.name}`"}
    if task.needs_responses:
        options = {"--samples": task.config.samples, "--thinking": task.config.thinking}
        for flag, value in options.items():
            settings[flag] = "unset" if value is None else str(value)
    return settings


def list_used_backends(task: Task, info: api.InfoReply) -> list[api.Backend]:
    """Returns the generator, and the judge that `task` names or else the default judges."""
    judge_name = task.config.judge
    return [
        backend
        for backend in info.backends
        if backend.role == GENERATOR
        or (backend.judge_name == judge_name if judge_name else backend.is_default)
    ]


class PinnedSettings:
    """The command's settings, and the models that the service reported when the run started."""

    def __init__(self, task: Task, info: api.InfoReply) -> None:
        self._command_settings = describe_command(task)
        self._settings_by_role: dict[str, dict[str, str]] = {role: {} for role in _MODEL_KEYS}
        for backend in list_used_backends(task, info):
            if backend.model:
                self._settings_by_role[backend.role] = _describe_model(
                    backend.role, backend.name, backend.model, backend.root, backend.prompt
                )
        namespace = task.config.namespace or info.namespace
        self._settings_by_role[GENERATOR]["the namespace"] = namespace

    def describe_service(self) -> dict[str, str]:
        return {
            key: value
            for settings in self._settings_by_role.values()
            for key, value in settings.items()
        }

    def describe_record(self, pending: PendingExample, checkpoint: Checkpoint) -> dict[str, str]:
        """Returns the settings that `pending`'s scores depend on, checked against `checkpoint`.

        A record with no score pins nothing, so that settings which only fail can be corrected.
        """
        scored = [result for result in pending.results if result.status == "ok"]
        if not scored:
            return {}
        settings = dict(self._command_settings)
        if not pending.example.rubric:
            settings |= self._settings_by_role[GENERATOR]
        role = TYPED if scored[0].raw_score is None else POINTS
        # An `unscorable` result is final in a ranking, so it must come from the same judge.
        for result in pending.results:
            if result.status in ("ok", "unscorable") and result.model:
                judge_settings = self._describe_judge(role, result)
                checkpoint.check_settings(judge_settings, unsaved_settings=settings)
                settings |= judge_settings
        return settings

    def _describe_judge(self, role: str, result: Result) -> dict[str, str]:
        protocol, model = result.judge or "", result.model or ""
        if result.prompt_hash:
            root = result.model_root or ""
            return _describe_model(role, protocol, model, root, result.prompt_hash)
        # A result from an earlier rubricd has no `model_root` or `prompt_hash`.
        return self._settings_by_role[role] | {_MODEL_KEYS[role]: _format_model(protocol, model)}


def _format_model(protocol: str, model: str) -> str:
    return f"{model} ({protocol})"


def _describe_model(
    role: str, protocol: str, model: str, root: str, prompt_hash: str
) -> dict[str, str]:
    return {
        _MODEL_KEYS[role]: _format_model(protocol, model),
        f"the source of {_MODEL_KEYS[role]}": f"root {root}, prompts {prompt_hash}",
    }
