"""The blocking client."""

import os
import threading
from collections.abc import Generator, Iterable, Sequence, Sized
from concurrent.futures import Future
from typing import Any, Self

from rubricd.client.transport.channel import ServiceError, Target
from rubricd.client.transport.connection import Connection
from rubricd.client.transport.input_reader import start_reader
from rubricd.client.transport.pipeline import RequestPipeline, prefetch_rubrics
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.chat_templates import parse_prompt
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.requests import (
    PendingRecord,
    PendingRubricRecord,
    PendingScoreRecord,
    RequestOptions,
)
from rubricd.rubrics.results import Event, Ranking, Result, Rubric, convert_rubric
from rubricd.rubrics.stored_rubrics import parse_stored_rubric

Events = Generator[Event, None, None]


class Client:
    """Scores responses on a rubricd frontend.

    It connects on first use, reconnects, and resends unanswered requests. It can be pickled, and
    shared between threads. Invalid input and outages are returned as statuses, not as exceptions.

    A prompt is text or a list of chat messages. Text that a known chat template has rendered
    counts as its messages. A response is text, or the chat messages of a rollout with tool steps.
    All scores of one call come from one judge: the one that `judge` names, or else the default.
    `run` and `step` label the results in the frontend's reward log.

    `address` is HOST:PORT, or several in a list or joined by commas. The address and the
    credentials default to RUBRICD_SERVER, RUBRICD_TOKEN, RUBRICD_TLS_CA, RUBRICD_TLS_NAME and
    RUBRICD_NO_TLS. With no frontend for `reconnect_seconds`, results are `unavailable`; after 5 s
    if every connection so far has been refused.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_name: str | None = None,
        no_tls: bool | None = None,
        reconnect_seconds: float = 60,
    ) -> None:
        target = Target.from_arguments(address, token, tls_ca, tls_name, no_tls)
        self._connection = Connection(target, reconnect_seconds)

    def score(
        self,
        prompt: Any,
        responses: Sequence[Any],
        *,
        rubric: Any = None,
        samples: int | None = None,
        thinking: bool | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
        reference: str | None = None,
        judge: str | None = None,
        run: str | None = None,
        step: int | None = None,
    ) -> list[Result]:
        """One result for each response, in order. With no `rubric`, the prompt's own is used."""
        options = RequestOptions(
            samples,
            thinking,
            namespace,
            timeout,
            results_only=True,
            judge=judge,
            run=run,
            step=step,
        )
        return sort_results(
            self._iterate_events(
                PendingScoreRecord, make_records(prompt, responses, rubric, reference), options
            )
        )

    def rank(
        self,
        prompt: Any,
        responses: Sequence[Any],
        *,
        pairs: bool = False,
        rubric: Any = None,
        samples: int | None = None,
        thinking: bool | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
        reference: str | None = None,
        judge: str | None = None,
        run: str | None = None,
        step: int | None = None,
    ) -> Ranking:
        """The best response, and with `pairs` a chosen and a rejected one. Not for RL rewards."""
        options = RequestOptions(
            samples,
            thinking,
            namespace,
            timeout,
            True,
            select_goal(True, pairs),
            judge=judge,
            run=run,
            step=step,
        )
        return extract_ranking(
            list(
                self._iterate_events(
                    PendingScoreRecord, make_records(prompt, responses, rubric, reference), options
                )
            )
        )

    def stream(
        self,
        records: Iterable[Any],
        *,
        samples: int | None = None,
        thinking: bool | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
        results_only: bool = False,
        rank: bool = False,
        pairs: bool = False,
        judge: str | None = None,
        run: str | None = None,
        step: int | None = None,
    ) -> Events:
        """The events of many records, as they happen. Closing the iterator cancels the rest.

        A record has `prompt`, `response` or `responses`, and optionally `id`, `rubrics` and
        `reference`. With `rank` or `pairs`, each has one `ranking` event and no `result` events.

        Unless `records` is a list or tuple, it is read on another thread, at most one window ahead,
        so it may block or be endless. An exception that it raises is raised here.
        """
        options = RequestOptions(
            samples,
            thinking,
            namespace,
            timeout,
            results_only,
            select_goal(rank, pairs),
            judge=judge,
            run=run,
            step=step,
        )
        return self._iterate_events(PendingScoreRecord, records, options)

    def rubric(
        self,
        prompt: Any,
        *,
        generate: bool = True,
        namespace: str | None = None,
        timeout: float | None = None,
    ) -> Rubric:
        """The prompt's rubric. Without `generate`, it has no items unless one is stored."""
        options = RequestOptions(namespace=namespace, timeout=timeout, lookup_only=not generate)
        return extract_rubric(
            list(self._iterate_events(PendingRubricRecord, [{"prompt": prompt}], options))
        )

    def rubrics(
        self,
        records: Iterable[Any],
        *,
        generate: bool = True,
        background: bool = False,
        namespace: str | None = None,
        timeout: float | None = None,
    ) -> Events:
        """One `rubric` event for each record's prompt. With `background`, they yield to scoring."""
        options = RequestOptions(
            namespace=namespace, timeout=timeout, lookup_only=not generate, background=background
        )
        return self._iterate_events(PendingRubricRecord, records, options)

    def prefetch(self, prompts: Iterable[Any], *, namespace: str | None = None) -> Future[int]:
        """Generate the prompts' rubrics in the background, until the client is closed.

        Returns immediately. The future's result is the count of ready rubrics, and can be ignored.
        """
        return prefetch_rubrics(self._connection, prompts, namespace)

    def stored_rubrics(
        self, *, namespace: str | None = None, key: str | None = None
    ) -> Generator[tuple[list[dict[str, str]], Rubric], None, None]:
        """Each prompt of a namespace, as chat messages, with its rubric. `key` selects a rubric."""
        target = self._connection.target
        request = api.ListRubricsRequest(namespace=namespace or "", rubric_key=key or "")
        with target.open_stub() as stub:
            for stored in stub.ListRubrics(request, metadata=target.metadata):
                prompt = [
                    {"role": message.role, "content": message.content}
                    for message in stored.messages
                ]
                reply = api.RubricReply(
                    status=api.STATUS_OK, rubric=stored.rubric, source=api.SOURCE_STORED
                )
                yield prompt, convert_rubric(reply)

    def import_rubrics(
        self,
        rubrics: Iterable[tuple[Any, Any]],
        *,
        replace: bool = False,
        namespace: str | None = None,
    ) -> api.ImportRubricsReply:
        """Store up to 1,000 pairs of a prompt and its rubric, or none if any is invalid.

        A prompt that has a different rubric keeps it, unless `replace` is set.
        """
        request = api.ImportRubricsRequest(namespace=namespace or "", replace=replace)
        for index, (prompt, rubric) in enumerate(rubrics):
            try:
                request.rubrics.append(parse_stored_rubric(prompt, rubric))
            except StatusError as failure:
                raise ServiceError(f"the pair at index {index} is invalid: {failure}") from None
        target = self._connection.target
        with target.open_stub() as stub:
            reply: api.ImportRubricsReply = stub.ImportRubrics(
                request, metadata=target.metadata, timeout=120
            )
        return reply

    def delete_rubric(self, prompt: Any, *, namespace: str | None = None) -> bool:
        """Delete a prompt's rubric. False if it had none."""
        try:
            messages = parse_prompt(prompt)
        except StatusError as failure:
            raise ServiceError(str(failure)) from None
        request = api.DeleteRubricsRequest(namespace=namespace or "", messages=messages)
        return bool(self._delete_rubrics(request))

    def delete_namespace(self, namespace: str) -> int:
        """Delete a namespace's generator identity and rubrics. Returns the rubric count."""
        return self._delete_rubrics(api.DeleteRubricsRequest(namespace=namespace, all=True))

    def info(self) -> api.InfoReply:
        """The frontend's version, limits and backends. Raises `ServiceError` if none answers."""
        target = self._connection.target
        with target.open_stub() as stub:
            reply: api.InfoReply = stub.Info(
                api.InfoRequest(), metadata=target.metadata, timeout=10
            )
        self._connection.has_reached_server = True
        return reply

    def close(self) -> None:
        """Cancel pending requests and disconnect. A later call connects again."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _delete_rubrics(self, request: api.DeleteRubricsRequest) -> int:
        target = self._connection.target
        with target.open_stub() as stub:
            return int(stub.DeleteRubrics(request, metadata=target.metadata, timeout=120).deleted)

    def _iterate_events(
        self, record_type: type[PendingRecord], records: Iterable[Any], options: RequestOptions
    ) -> Events:
        ready = threading.Event()
        pipeline = RequestPipeline(self._connection, record_type, options, ready.set)
        reader = start_reader(records, pipeline)
        events = pipeline.iterate_events(reader.resume)
        try:
            for event in events:
                if event:
                    yield event
                else:
                    ready.wait()
                    ready.clear()
        finally:
            events.close()
            reader.stop()


def make_records(prompt: Any, responses: Any, rubric: Any, reference: Any) -> list[dict[str, Any]]:
    """Returns one record for `responses`, or an empty list if there are none."""
    if isinstance(responses, Sized) and not isinstance(responses, str) and len(responses) == 0:
        return []
    return [{"prompt": prompt, "responses": responses, "rubrics": rubric, "reference": reference}]


def select_goal(rank: bool, pairs: bool) -> "api.Goal.ValueType":
    if pairs:
        return api.GOAL_PAIR
    return api.GOAL_BEST if rank else api.GOAL_UNSPECIFIED


def sort_results(events: Iterable[Event]) -> list[Result]:
    return sorted(
        (event.result for event in events if event.result), key=lambda result: result.index
    )


def extract_ranking(events: list[Event]) -> Ranking:
    return next((event.ranking for event in events if event.ranking), Ranking(0, None, []))


def extract_rubric(events: list[Event]) -> Rubric:
    return next(event.rubric for event in events if event.rubric)
