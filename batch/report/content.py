"""The content of a report, which `score`, `eval`, `compare` and `audit` each build.

Every string is displayed as plain text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rubricd.rubrics.results import Result

# A role and its text.
type Turn = tuple[str, str]


@dataclass(frozen=True)
class Response:
    """One column of a group."""

    result: Result
    # The answer that the judge saw. None if it is unknown, as in a result file.
    text: str | None = None
    # The same response under the second of `Report.sources`. Its rubric may be another one.
    other_result: Result | None = None
    # The column's heading. The default is "Response N", with its index in the group.
    name: str = ""
    # The turns between the prompt and the answer.
    steps: Sequence[Turn] = ()
    # The complete last turn, if it has text that the judge did not see.
    original: str | None = None
    is_preferred: bool = False
    # For each of `result.judgments`, whether the data set labels it as met.
    labels: Sequence[bool | None] = ()


@dataclass(frozen=True)
class Group:
    """The responses to one prompt."""

    # Displayed as its title, and used in links.
    id: str
    responses: Sequence[Response]
    prompt: Sequence[Turn] = ()
    # Such as "line 12" or "step 1,200".
    location: str = ""
    # The page has a filter for it.
    subset: str | None = None
    # How the scores agree with a preference label: correct, wrong, tie, failed or draw.
    outcome: str | None = None


@dataclass(frozen=True)
class Link:
    """Refers to a group, or to the response at `response_index` of its `responses`."""

    group_id: str
    response_index: int | None = None


@dataclass(frozen=True)
class Finding:
    sentence: str
    examples: Sequence[Link] = ()


@dataclass(frozen=True)
class Headline:
    name: str
    # Displayed in large type, so it is a number or a few words.
    value: str
    details: str = ""
    # How `value` is computed.
    explanation: str = ""


@dataclass(frozen=True)
class Table:
    """The first column holds labels, and the others are right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Series:
    name: str
    # Pairs of x and y, in ascending order of x. A y of None or NaN is omitted.
    points: Sequence[tuple[float, float | None]]


@dataclass(frozen=True)
class Marker:
    """A labelled vertical line, such as the first step of a finding."""

    x: float
    label: str


@dataclass(frozen=True)
class Plot:
    title: str
    series: Sequence[Series]
    markers: Sequence[Marker] = ()
    description: str = ""
    # "time" displays x, in seconds since the Unix epoch, as UTC. Any other text names an integer x.
    x_name: str = "step"
    # "percent" displays a y of 0.25 as 25%.
    y_format: Literal["number", "percent"] = "number"
    # The y axis covers at least this range, so that noise does not resemble a trend.
    y_range: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """Everything on the page except its groups, which are streamed."""

    # The subcommand's name, such as "audit".
    command: str
    title: str
    headline: Headline | None = None
    notes: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()
    # The names of the two files or judges behind `Response.result` and `Response.other_result`.
    sources: tuple[str, str] | None = None
    # How the groups were selected, if they are only examples. The page then omits its histogram
    # and pass rates, which it computes from the groups.
    selection: str = ""
