import re

from hypothesis import given, settings
from hypothesis import strategies as st

from rubricd import prompts
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.parse_rubric import parse_rubric
from rubricd.workers.protocols.plain import RUBRIC


def test_the_example_obeys_the_regex():
    assert re.fullmatch(RUBRIC, prompts.read_prompt("plain_example_rubric").strip())


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.from_regex(RUBRIC, fullmatch=True, alphabet=st.characters(codec="utf-8")))
def test_whatever_the_regex_allows_is_a_valid_rubric(text):
    kinds = [item.kind for item in parse_rubric(text)]
    assert kinds == [api.KIND_HARD_RULE, api.KIND_HARD_RULE, api.KIND_PRINCIPLE]
