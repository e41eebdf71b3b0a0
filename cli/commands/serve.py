"""The long-running commands: `serve` and `worker`."""

from typing import Any

import click

from rubricd.cli import options
from rubricd.cli.connection import LOCAL_HINT, NO_BACKEND_MESSAGE, build_service_config
from rubricd.cli.options import option
from rubricd.errors import StartupError
from rubricd.launcher.local_service import run_service
from rubricd.runtime import logs
from rubricd.runtime.settings import FrontendSettings

QUEUE_HINT = "\n  --queue ENDPOINT                    workers that you start with `rubricd worker`"


@click.command()
@option("--listen", metavar="HOST:PORT", default=FrontendSettings.listen, help="The gRPC address.")
@option("--http-listen", metavar="HOST:PORT", help="Serve the HTTP API too.")
@option("--reward-log", metavar="DIRECTORY", help="Log every result there, for `rubricd audit`.")
@option(
    "--reward-log-mib",
    type=click.IntRange(min=1),
    default=FrontendSettings.reward_log_mib,
    help="The size of the reward log, in MiB, above which its oldest files are deleted.",
)
@options.service
@option(
    "--namespace",
    metavar="NAME",
    callback=options.check_namespace,
    help="For requests that name none.  [default: default]",
)
@option(
    "--queue-mib",
    type=click.IntRange(min=1),
    default=FrontendSettings.queue_mib,
    help="The total size of in-flight requests, in MiB, above which callers are throttled.",
)
@options.token
@option("--tls-cert", metavar="FILE", help="The frontend's certificate chain, as PEM.")
@option("--tls-key", metavar="FILE", help="Its private key, as PEM.")
@options.no_tls
@options.daemon
def serve(**flags: Any) -> None:
    """Run a frontend, and workers for the backends named or launched."""
    config = build_service_config(flags)
    logs.configure_logging(config.frontend.log_level)
    if not config.frontend.queue and not config.has_backend:
        raise StartupError(NO_BACKEND_MESSAGE + LOCAL_HINT + QUEUE_HINT)
    if config.launch and not config.worker_count:
        raise StartupError(
            "--launch needs --workers of at least 1: only they have the engines' keys"
        )
    if not config.frontend.queue and not config.worker_count:
        raise StartupError("--workers 0 needs --queue, for workers that you start")
    run_service(config)


@click.command()
@options.backends
@options.daemon
def worker(**flags: Any) -> None:
    """Run one worker, connected to every frontend at --queue."""
    settings = options.build_worker_settings(flags, options.read_config(flags))
    if not settings.queue:
        raise StartupError("a worker needs --queue ENDPOINT, the same as its frontend's")
    if not settings.has_backend:
        raise StartupError(NO_BACKEND_MESSAGE)
    from rubricd.workers.worker import run_worker

    run_worker(settings)
