"""Logs go to standard error: as text on a terminal, and otherwise as JSON lines.

Prompts, responses and keys are never logged. Neither are a backend's error messages, which can
quote them.
"""

import sys

import structlog
from structlog.typing import Processor


def configure_logging(level: str) -> None:
    renderer: Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
