"""How to read a data set."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    encoding: str | None = None
    # For each field, the columns that --column names for it.
    columns: dict[str, list[str]] = field(default_factory=dict)
    # A second file, whose responses are joined to the records.
    responses_path: str | None = None
    limit: int | None = None
