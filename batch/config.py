"""The settings of a run over a file."""

from dataclasses import dataclass, field

from rubricd.batch.dataset.config import DatasetConfig


@dataclass(frozen=True, kw_only=True)
class RequestConfig:
    """The arguments of `Client.stream` that apply to every record."""

    samples: int | None = None
    thinking: bool | None = None
    namespace: str | None = None
    timeout: float | None = None
    judge: str | None = None


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    # The JSON Lines file. None selects standard output.
    path: str | None = None
    # The HTML report, if one is requested.
    report_path: str | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    # "-" selects standard input.
    input_path: str
    # Replaces `input_path` in messages.
    input_name: str | None = None
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    request: RequestConfig = field(default_factory=RequestConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    # An evaluation reads the input's labels, and reserves standard output for its summary.
    is_evaluation: bool = False
