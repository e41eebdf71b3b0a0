"""The exceptions of the trainer plug-ins, and how an exception aborts a run."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from rubricd.client.reward.metrics import log
from rubricd.errors import RubricdError
from rubricd.rubrics.errors import InvalidError


class TrainingAbortError(RubricdError, RuntimeError):
    """Valid rewards cannot be computed, so the training run must stop."""


class HookError(TrainingAbortError):
    """The installed trainer lacks something that its plug-in overrides or depends on."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}, so rubricd's plug-in does not support this version of the trainer. "
            "rubricd's docs/trainers/README.md lists the tested versions."
        )


class RewardMaskedError(RubricdError, RuntimeError):
    """A rollout has no reward because of an outage, and the trainer must exclude it."""


class Halt(BaseException):
    """Replaces `TrainingAbortError` for a trainer that catches every `Exception`."""


@contextlib.contextmanager
def abort_on_invalid() -> Iterator[None]:
    """Gives an error of the record parser the type and format of an `invalid` result's."""
    try:
        yield
    except InvalidError as error:
        raise TrainingAbortError(f"invalid ({error.error.code}): {error}") from error


@contextlib.asynccontextmanager
async def abort_run_on_error(abort_run: Callable[[str], Awaitable[None]]) -> AsyncIterator[None]:
    """Passes any exception but `RewardMaskedError` to `abort_run`, for trainers that catch them."""
    try:
        with abort_on_invalid():
            yield
    except RewardMaskedError:
        raise
    except Exception as error:
        cause = str(error)
        if not isinstance(error, TrainingAbortError):
            cause = f"{type(error).__name__}: {cause}"
        message = f"rubricd stopped the run: {cause}"
        log.error("%s", message)
        await abort_run(message)
        raise TrainingAbortError(message) from error
