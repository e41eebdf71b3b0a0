"""The `rubricd` command group, and the exit status of its errors.

A command is imported only when it is used, so that each starts quickly.
"""

import importlib
import sys
from typing import Any

import click

from rubricd.errors import RubricdError

# Each command, and the module in `commands` that defines it under the same name.
_COMMAND_MODULES = {
    "score": "score",
    "rank": "rank",
    "rubrics": "rubrics",
    "eval": "eval",
    "compare": "compare",
    "audit": "audit",
    "tune": "tune",
    "store": "store",
    "serve": "serve",
    "worker": "serve",
    "doctor": "doctor",
    "credentials": "credentials",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            return None
        module = importlib.import_module(f"rubricd.cli.commands.{_COMMAND_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RubricdError as error:
            click.echo(f"rubricd: {error}", err=True)
            sys.exit(2)
        except BrokenPipeError:
            raise  # click exits silently, as `| head` expects
        except OSError as error:
            click.echo(f"rubricd: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rubricd")
def rubricd() -> None:
    """Rubric rewards for RL trainers.

    Every option has a variable: --judge-url is RUBRICD_JUDGE_URL. The exit status is 0 when every
    result is ok, 1 when some are not, and 2 when the command could not run.
    """
