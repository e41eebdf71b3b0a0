"""Rewards as a trainer gets them, through the TRL plug-in."""

import contextlib
import uuid

from rubricd.client.trl import RubricReward
from tests.harness import Service, build_backend_flags
from tests.scripted import Scripted

RULE = ["Is correct. [Hard Rule]"]
POINT = [{"criterion": "Is correct.", "points": 1}]


def make_good_responses(count, directives=""):
    """Distinct responses, each of which a working judge gives 1."""
    return [f"{uuid.uuid4().hex} [[scores 1]]{directives}" for _ in range(count)]


class Trainer:
    def __init__(self, service, **settings):
        self.reward = RubricReward(service.address, **{"thinking": False, **settings})

    def get_rewards(self, responses, rubric=RULE):
        count = len(responses)
        return self.reward(["A prompt."] * count, responses, rubrics=[rubric] * count)


@contextlib.contextmanager
def serve_replicas(count, *flags, **settings):
    """Yields a service with default settings but for `flags`, and its scripted replicas."""
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(Scripted(**settings)) for _ in range(count)]
        yield stack.enter_context(Service(*build_backend_flags(*replicas), *flags)), replicas


def list_warnings(service):
    return [text for backend in service.client.info().backends for text in backend.warnings]
