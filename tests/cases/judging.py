"""Shared rubrics and helpers for tests of single judgments."""

import contextlib
import dataclasses
import uuid

import pytest

from tests.scripted import format_verdict, think

TYPED = ["Is in English. [Hard Rule]", "Is short. [Hard Rule]", "Is clear. [Principle]"]
POINTS = [
    {"criterion": "Admits what is unknown.", "points": 3},
    {"criterion": "Names what is missing.", "points": 2},
    {"criterion": "Diagnoses without evidence.", "points": -4},
]
GOOD = think(format_verdict(1, 0, 80))
GOOD_SCORE = pytest.approx(1 + 80 / 101)


class Trial:
    """A test's view of the shared service. A unique prompt isolates its rules and calls."""

    def __init__(self, client, model):
        self.client, self.model = client, model
        self.name = uuid.uuid4().hex
        self.prompt = f"Question {self.name}"

    @property
    def calls(self):
        return self.model.find(self.name)

    def queue_replies(self, *replies):
        self.model.on(self.name, *replies)

    def score(self, response="An answer.", rubric=TYPED, **options):
        [result] = self.client.score(self.prompt, [response], rubric=rubric, **options)
        return result


def get_item_scores(result):
    assert result.status == "ok", result.error
    return [judgment.score for judgment in result.judgments]


def get_failure(result):
    assert result.score is None
    assert not result.judgments
    return result.status, result.error.code


@contextlib.contextmanager
def open_scripted_trial(client, model, **settings):
    """Yield a `Trial` with `settings` applied to `model`, and restore the settings on exit."""
    original_settings = model.settings
    model.settings = dataclasses.replace(original_settings, **settings)
    try:
        yield Trial(client, model)
    finally:
        model.settings = original_settings
