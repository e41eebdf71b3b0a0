"""The OpenAPI document. Its reply schemas are derived from the classes that produce the replies."""

import dataclasses
import types
import typing
from importlib import metadata
from typing import Any

from rubricd.rubrics import limits, results
from rubricd.rubrics.records import MAX_JSON_VALUES
from rubricd.server.http.body import JSON_TYPE
from rubricd.server.http.options import OPTION_SCHEMAS
from rubricd.server.http.replies import EVENT_STREAM_TYPE

type Schema = dict[str, Any]

_SCALAR_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
_EVENT_PAYLOADS = {
    "rubric": results.Rubric,
    "tool_call": results.ToolCall,
    "judgment": results.Judgment,
    "result": results.Result,
    "progress": results.Progress,
}
_NESTED_CLASSES = (results.Error, results.Usage, results.Sample)
_ERROR_DESCRIPTIONS = {
    400: "The request is `invalid`.",
    401: "The token is wrong or missing.",
    403: "The request has an Origin header, or a foreign Host header and no token is set.",
    408: "The body arrived too slowly.",
    413: f"The body exceeds {limits.MAX_MESSAGE_BYTES:,} bytes or {MAX_JSON_VALUES:,} values.",
    415: f"The body is not uncompressed `{JSON_TYPE}`.",
    429: "The frontend is full. Retry after Retry-After.",
    503: "The frontend is stopping or, for a reward, there is an outage. Retry after Retry-After.",
}


def build_openapi_document() -> Schema:
    results_schema = _make_object({"results": _make_array(_make_reference("Result"))}, "results")
    event_item = {
        "event": {"enum": list(_EVENT_PAYLOADS)},
        "data": {
            "type": "string",
            "contentMediaType": JSON_TYPE,
            "contentSchema": _make_reference("Event"),
        },
    }
    score_reply = {
        "description": "One result for each response, in order, or the events as they occur. "
        "A malformed record gives `invalid` results.",
        "content": {
            JSON_TYPE: {"schema": results_schema},
            EVENT_STREAM_TYPE: {"schema": _make_object(event_item, "event", "data")},
        },
    }
    reward_reply = {
        "description": "The response's `score`, or 0 if it is `unscorable`.",
        "content": {JSON_TYPE: {"schema": {"type": "number"}}},
    }
    classes = (*_EVENT_PAYLOADS.values(), *_NESTED_CLASSES)
    return {
        "openapi": "3.1.0",
        "info": {"title": "rubricd", "version": metadata.version("rubricd")},
        "paths": {
            "/v1/score": _build_path("score", "Score a record's responses.", score_reply),
            "/v1/reward": _build_path("reward", "Score one response, as a number.", reward_reply),
        },
        "security": [{}, {"bearer": []}, {"basic": []}],
        "components": {
            "schemas": {cls.__name__: _convert_dataclass(cls) for cls in classes}
            | {"Event": _build_event_schema(), "Record": _build_record_schema()},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer", "description": "`--token`, if set."},
                "basic": {"type": "http", "scheme": "basic", "description": "It as the password."},
            },
        },
    }


def _build_path(operation_id: str, summary: str, reply: Schema) -> Schema:
    error_schema = _make_object({"error": _make_reference("Error")}, "error")
    error_replies = {
        str(status): {"description": text, "content": {JSON_TYPE: {"schema": error_schema}}}
        for status, text in _ERROR_DESCRIPTIONS.items()
    }
    example = {
        "prompt": "Name a river in Europe.",
        "response": "The Rhine.",
        "rubrics": [{"criterion": "Names a European river.", "points": 2}],
    }
    body = {"schema": _make_reference("Record"), "example": example}
    operation = {
        "operationId": operation_id,
        "summary": summary,
        "parameters": [
            {"name": name, "in": "query", "schema": schema}
            for name, schema in OPTION_SCHEMAS.items()
        ],
        "requestBody": {"required": True, "content": {JSON_TYPE: body}},
        "responses": {"200": reply} | error_replies,
    }
    return {"post": operation}


def _build_record_schema() -> Schema:
    text = {"type": "string"}
    message = _make_object({"role": text, "content": text}, "role", "content")
    text_or_chat = {"anyOf": [text, _make_array(message)]}
    item_fields = {
        "criterion": text,
        "points": {"type": "number"},
        "kind": {"enum": ["hard_rule", "principle", "points"]},
    }
    item = {"anyOf": [text, _make_object(item_fields, "criterion")]}
    fields = {
        "id": {"description": "Any value. Each result repeats it."},
        "prompt": text_or_chat,
        "response": text_or_chat,
        "responses": _make_array(text_or_chat) | {"maxItems": limits.MAX_RESPONSES},
        "rubrics": _make_array(item) | {"maxItems": limits.MAX_RUBRIC_ITEMS},
        "reference": text,
        "label": {"description": "A trainer's label: a rubric, a row or a reference answer."},
    }
    description = (
        "A prompt, `response` or `responses`, and options. Without `rubrics`, the prompt's stored "
        "rubric is used or generated. Every other layout of a JSON Lines record works too."
    )
    return _make_object(fields | OPTION_SCHEMAS) | {"description": description}


def _build_event_schema() -> Schema:
    fields = {
        "type": {"enum": list(_EVENT_PAYLOADS), "description": "Names the field with the payload."},
        "id": {},
        "index": {"type": "integer"},
        "sample": {"type": "integer"},
        "last": {"type": "boolean", "description": "A stream that ends without it is incomplete."},
    }
    payloads = {name: _convert_type(cls) for name, cls in _EVENT_PAYLOADS.items()}
    return _make_object(fields | payloads, "type", "id", "last")


def _convert_dataclass(cls: type) -> Schema:
    """Describes the output of `to_plain_data`, which omits most fields that are None."""
    hints = typing.get_type_hints(cls)
    required = [name for name, hint in hints.items() if not isinstance(hint, types.UnionType)]
    return _make_object({name: _convert_type(hint) for name, hint in hints.items()}, *required)


def _convert_type(hint: Any) -> Schema:
    if isinstance(hint, types.UnionType):
        return {"anyOf": [_convert_type(member) for member in typing.get_args(hint)]}
    if typing.get_origin(hint) is list:
        return _make_array(_convert_type(typing.get_args(hint)[0]))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _make_reference(hint.__name__)
    if hint is types.NoneType:
        return {"type": "null"}
    return {} if hint is Any else {"type": _SCALAR_TYPES[typing.get_origin(hint) or hint]}


def _make_object(properties: Schema, *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _make_array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _make_reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}
