"""The registry of protocols, and the HTTP client that all of them use."""

import subprocess
import sys

import pytest

from rubricd.rubrics.items import GENERATOR, POINTS, TYPED
from rubricd.workers.protocols import PROTOCOLS, load_protocol_class
from tests.harness import Service
from tests.scripted import Scripted


@pytest.mark.parametrize(("flag", "name"), PROTOCOLS)
def test_every_entry_is_a_complete_protocol_for_its_flag(flag, name):
    protocol_class = load_protocol_class(flag, name)
    allowed_roles = {"generator": {GENERATOR}, "judge": {TYPED, POINTS}, "grader": {POINTS}}
    assert protocol_class.roles and set(protocol_class.roles) <= allowed_roles[flag]
    assert protocol_class.min_context_tokens > 0
    assert not protocol_class.__abstractmethods__


def test_listing_the_protocols_does_not_import_openai():
    code = "import sys, rubricd.cli.options; sys.exit('openai' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_variables_for_openai_never_reach_a_backend():
    names = "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"
    variables = dict.fromkeys(names, "private") | {"OPENAI_CUSTOM_HEADERS": "X-Key: private"}
    with Scripted() as model, Service("--grader-url", model.url, env=variables) as service:
        service.client.score("p", ["r"], rubric=[{"criterion": "c", "points": 1}])
        [call] = model.calls
        assert "private" not in str(call.headers)
