"""Hooks for `FakeMachine` that make its scripted grader noisy, or corrupt."""

import json
import random
from os import environ
from pathlib import Path

from tests.scripted import compute_item_scores


def flip_verdicts(model, flip_rate):
    """The flips depend on the engine's start, so that its two baseline runs differ."""
    start_count = len(Path(environ["FAKE_MACHINE"], "starts.jsonl").read_text().splitlines())

    def build_reply(call):
        rng = random.Random(f"{start_count} {call.answer}")
        scores = compute_item_scores(call.answer, call.criteria)
        return json.dumps([bool(score) != (rng.random() < flip_rate) for score in scores])

    model.always("Answer ", build_reply, role="grader")


def add_noise(model, argv):
    flip_verdicts(model, 0.003)


def corrupt_verdicts(model, argv):
    flip_verdicts(model, 0.1)
