"""`rubricd store`: look up, export, import and delete stored rubrics. It needs no model."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import IO, Any, NoReturn

import click

from rubricd.batch.dataset.config import DatasetConfig
from rubricd.batch.output import check_output_directory, open_atomic_write
from rubricd.batch.progress import MAX_REPORTED_PROBLEMS, escape_terminal_text, print_status
from rubricd.batch.rubric_import import RubricImport
from rubricd.batch.tasks import encode_lines
from rubricd.cli import file_options, options
from rubricd.cli.connection import open_client
from rubricd.cli.options import Flags, option
from rubricd.client import Client, Rubric
from rubricd.errors import StartupError
from rubricd.rubrics.chat_templates import get_rendered_text

_RUBRIC_KEY = re.compile("[0-9a-f]{32}")
_connection_options = options.combine_options(options.namespace, options.server_or_service)
_chat_option = option("--chat", is_flag=True, help="PROMPT is a JSON list of chat messages.")


@click.group()
def store() -> None:
    """Look up, export, import and delete stored rubrics."""


@store.command()
@click.argument("query", metavar="PROMPT_OR_KEY")
@_chat_option
@_connection_options
def show(query: str, **flags: Any) -> None:
    """Show the rubric that is stored for a prompt, without generating one.

    For a result's `rubric_key`, show that rubric with each prompt that has it.
    """
    prompt = _parse_prompt(query, flags)
    with _open_store(flags) as (client, namespace):
        rubric = client.rubric(prompt, generate=False, namespace=namespace)
        if rubric.items:
            _print_rubric(prompt, rubric)
        elif _RUBRIC_KEY.fullmatch(query):
            _print_rubrics_with_key(client, namespace, query)
        elif rubric.error:
            raise StartupError(rubric.error.message)
        else:
            _exit_not_found(namespace)


@store.command()
@option("-o", "--output", metavar="OUT.jsonl", help="The output file.")
@file_options.overwrite
@_connection_options
def export(output: str | None, overwrite: bool, **flags: Any) -> None:
    """Write a namespace's prompts and rubrics as JSON Lines, which the file commands read."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = sys.stdout.buffer
        if output and output != "-":
            check_output_directory(output)
            if os.path.exists(output) and not (overwrite and os.path.isfile(output)):
                raise StartupError(f"{output} exists. Name another output, or use --overwrite.")
            file = stack.enter_context(open_atomic_write(output))
        client, namespace = stack.enter_context(_open_store(flags))
        rubric_count = 0
        for messages, rubric in client.stored_rubrics(namespace=namespace):
            file.write(_encode_rubric_line(_simplify_prompt(messages), rubric))
            rubric_count += 1
    print_status(f"Exported {rubric_count:,} rubrics of the namespace {namespace}.")


@store.command("import")
@click.argument("file")
@option("--replace", is_flag=True, help="Replace a different rubric that a prompt already has.")
@file_options.layout
@_connection_options
def import_file(file: str, replace: bool, **flags: Any) -> None:
    """Store the rubrics of FILE's prompts. If any record is invalid, none is stored.

    FILE is the output of `store export` or `rubrics`, any file that `score` reads, or - for
    standard input. The exit status is 1 if some prompt keeps a different rubric.
    """
    config = DatasetConfig(encoding=flags["encoding"], columns=flags["column"])
    with contextlib.ExitStack() as stack:
        rubric_import = RubricImport(file, config, stack)
        client, namespace = stack.enter_context(_open_store(flags))
        totals = rubric_import.execute(client, namespace, replace)
    for line in totals.conflict_lines[:MAX_REPORTED_PROBLEMS]:
        location = rubric_import.dataset.source.describe_location(line)
        print_status(f"conflict: {location}: the prompt has a different stored rubric")
    print_status(
        f"Rubrics in the namespace {namespace}: {totals.added_count:,} added, "
        f"{totals.replaced_count:,} replaced, {totals.unchanged_count:,} unchanged."
    )
    if rubric_import.skipped_count:
        print_status(f"Records skipped for having no rubric: {rubric_import.skipped_count:,}.")
    if conflict_count := len(totals.conflict_lines):
        print_status(f"Conflicts not imported: {conflict_count:,}. To import them, use --replace.")
        sys.exit(1)


@store.command()
@click.argument("prompt", required=False)
@_chat_option
@option("--all", "delete_all", is_flag=True, help="Delete every rubric in --namespace instead.")
@_connection_options
def delete(prompt: str | None, delete_all: bool, **flags: Any) -> None:
    """Delete the rubric of PROMPT. Its next request gets a new one."""
    if delete_all == (prompt is not None):
        raise click.UsageError("give either PROMPT or --all")
    if delete_all and not flags["namespace"]:
        raise click.UsageError("--all needs --namespace, even for the default one")
    parsed_prompt = None if prompt is None else _parse_prompt(prompt, flags)
    with _open_store(flags) as (client, namespace):
        if delete_all:
            rubric_count = client.delete_namespace(namespace)
            print_status(f"Deleted the namespace {namespace}, with {rubric_count:,} rubrics.")
        elif client.delete_rubric(parsed_prompt, namespace=namespace):
            print_status(f"Deleted the rubric from the namespace {namespace}.")
        else:
            _exit_not_found(namespace)


@contextlib.contextmanager
def _open_store(flags: Flags) -> Iterator[tuple[Client, str]]:
    """Yields a client and the namespace to use."""
    with open_client(flags, needs_backend=False) as client:
        yield client, flags["namespace"] or client.info().namespace


def _parse_prompt(text: str, flags: Flags) -> Any:
    try:
        return json.loads(text) if flags["chat"] else text
    except ValueError as error:
        raise click.UsageError(f"with --chat, PROMPT must be JSON: {error}") from None


def _simplify_prompt(messages: list[dict[str, str]]) -> Any:
    """Returns the text of a single user message, unless that would be parsed as a rendered chat."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        text = messages[0]["content"]
        return messages if get_rendered_text(text) else text
    return messages


def _print_rubric(prompt: Any, rubric: Rubric) -> None:
    if sys.stdout.isatty():
        from rubricd.cli import display

        print(display.format_rubric(rubric), end="")
    else:
        sys.stdout.buffer.write(_encode_rubric_line(prompt, rubric))


def _print_rubrics_with_key(client: Client, namespace: str, key: str) -> None:
    rubric = None
    for messages, rubric in client.stored_rubrics(namespace=namespace, key=key):
        if sys.stdout.isatty():
            for message in messages:
                print(escape_terminal_text(f"{message['role']}: {message['content']}"))
        _print_rubric(_simplify_prompt(messages), rubric)
    if not rubric:
        print_status(
            f"The namespace {namespace} has no rubric with the key {key}. "
            "A rubric that came with a file or a request is stored only by `store import`."
        )
        sys.exit(1)


def _encode_rubric_line(prompt: Any, rubric: Rubric) -> bytes:
    return encode_lines([{"prompt": prompt, "rubrics": rubric.items, "rubric_key": rubric.key}])


def _exit_not_found(namespace: str) -> NoReturn:
    print_status(f"The namespace {namespace} has no rubric for exactly this prompt.")
    sys.exit(1)
