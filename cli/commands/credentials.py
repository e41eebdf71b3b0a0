"""`rubricd credentials`: generate every secret of one deployment."""

import shlex
from pathlib import Path

import click

from rubricd.launcher.credentials import write_credentials


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
def credentials(directory: Path) -> None:
    """Generate the token, TLS certificate, queue keys and passwords, in a new directory."""
    directory = directory.expanduser().resolve()
    write_credentials(directory)
    quoted_directory = shlex.quote(str(directory))
    click.echo(
        f"On plain machines, each process first reads its own file:\n"
        f"  source {quoted_directory}/frontend.env\n"
        f"  source {quoted_directory}/worker.env\n"
        f"  source {quoted_directory}/client.env\n"
        f"On Kubernetes:\n"
        f"  kubectl create -n rubricd -f {quoted_directory}/kubernetes"
    )
