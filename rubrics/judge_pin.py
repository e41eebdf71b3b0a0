"""Hold a run's results to one judge for each kind of rubric."""

from rubricd.rubrics.judge_identity import JudgeIdentity, make_judge_changed_error
from rubricd.rubrics.results import Result, convert_error


class JudgePin:
    """It can be pickled, and shared between threads."""

    def __init__(self) -> None:
        # By whether the rubric has points: the two kinds may have different judges.
        self._first_judges: dict[bool, JudgeIdentity] = {}

    def check(self, result: Result) -> Result:
        """Returns `result`, or an `invalid` one if another judge gave an earlier score."""
        if result.status != "ok":
            return result
        judge = JudgeIdentity(
            result.judge or "",
            result.model or "",
            result.model_root or "",
            result.prompt_hash or "",
        )
        first = self._first_judges.setdefault(result.raw_score is not None, judge)
        if judge == first:
            return result
        return Result(
            result.id,
            result.index,
            "invalid",
            rubric_key=result.rubric_key,
            usage=result.usage,
            error=convert_error(make_judge_changed_error(first, judge).error),
        )
