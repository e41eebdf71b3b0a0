"""A public benchmark's leaderboard scores."""

from dataclasses import dataclass
from typing import Any

from rubricd.batch.evaluation.intervals import Estimate


@dataclass(frozen=True)
class BenchmarkResult:
    name: str
    sections: dict[str, Estimate]
    # None if a section is missing, because the mean would not be the leaderboard's.
    score: Estimate | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "sections": {title: section.to_dict() for title, section in self.sections.items()},
            "score": self.score.to_dict() if self.score else None,
        }
