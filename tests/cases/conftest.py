import pytest

from tests.cases.judging import open_scripted_trial
from tests.scripted import DIALECTS


@pytest.fixture
def trial(client, model):
    with open_scripted_trial(client, model) as trial:
        yield trial


@pytest.fixture(params=DIALECTS)
def dialect(request, trial):
    """Parametrize the test over the server dialects."""
    trial.model.settings.dialect = request.param
    return request.param
