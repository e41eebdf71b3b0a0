from click.testing import CliRunner

from rubricd.cli.main import rubricd


def invoke_rubricd(*args):
    """Runs a command in this process, to save its start-up."""
    return CliRunner().invoke(rubricd, list(map(str, args)), catch_exceptions=False)
