"""Read rubricd.toml: the named judges, the rubric generator and the engines' arguments."""

import json
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rubricd.errors import StartupError
from rubricd.runtime.engines import ENGINES
from rubricd.runtime.settings import BackendConfig

MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class ConfigFile:
    backends: tuple[BackendConfig, ...] = ()
    # By engine name, the arguments to add to `vllm serve`.
    engine_args: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_json_table(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except TypeError, ValueError:
        return False
    return isinstance(value, dict)


# For each key of a table, the predicate on its value, and the description of a valid value.
type Schema = Mapping[str, tuple[Callable[[Any], bool], str]]

_TEXT = _is_text, "a string"
_TABLE = (lambda value: isinstance(value, dict)), "a table"
_FILE_SCHEMA: Schema = {"judges": _TABLE, "generator": _TABLE, "engines": _TABLE}
_GENERATOR_SCHEMA: Schema = {
    "protocol": _TEXT,
    "urls": (
        lambda value: _is_text_list(value) and bool(value),
        'a list of URLs, such as ["http://HOST:PORT/v1"]',
    ),
    "model": _TEXT,
    "api_key_env": _TEXT,
    "prompt_file": _TEXT,
    "max_concurrency": (lambda value: type(value) is int and value > 0, "a positive integer"),
    "request": (_is_json_table, "a table of JSON values"),
}
_JUDGE_SCHEMA: Schema = {
    **_GENERATOR_SCHEMA,
    "default_for": (_is_text_list, 'a list of rubric kinds, such as ["typed", "points"]'),
}
_ENGINE_SCHEMA: Schema = {"args": (_is_text_list, 'a list of strings, such as ["--seed", "1"]')}


def read_config_file(path: str | Path) -> ConfigFile:
    """Raises `StartupError`, with the file and the key that is invalid."""
    path = Path(path)
    text = _read_text(path)
    try:
        document = tomllib.loads(text)
        _check_table(document, "", _FILE_SCHEMA)
        backends = [
            _parse_backend(name, table, path.parent, is_generator=False)
            for name, table in document.get("judges", {}).items()
        ]
        if "generator" in document:
            backends.append(
                _parse_backend("generator", document["generator"], path.parent, is_generator=True)
            )
        engines = document.get("engines", {})
        _check_table(engines, "engines.", dict.fromkeys(ENGINES, _TABLE))
        for name, table in engines.items():
            _check_table(table, f"engines.{name}.", _ENGINE_SCHEMA)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    except StartupError as error:
        raise StartupError(f"{path}: {error}") from None
    engine_args = {name: tuple(table.get("args", ())) for name, table in engines.items()}
    return ConfigFile(tuple(backends), engine_args)


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text.encode()) > MAX_FILE_BYTES:
        raise StartupError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes")
    return text


def _check_table(table: Any, prefix: str, schema: Schema, required: Collection[str] = ()) -> None:
    """No message includes a value, which may be a secret that was put under the wrong key."""
    if not isinstance(table, dict):
        raise StartupError(f"{prefix.rstrip('.')} must be a table, such as [judges.NAME]")
    for key, value in table.items():
        if key not in schema:
            raise StartupError(f"{prefix}{key} is unknown; the known keys are {', '.join(schema)}")
        is_valid, expected = schema[key]
        if not is_valid(value):
            raise StartupError(f"{prefix}{key} must be {expected}")
    for key in required:
        if key not in table:
            raise StartupError(f"{prefix}{key} is missing")


def _parse_backend(name: str, table: Any, directory: Path, is_generator: bool) -> BackendConfig:
    prefix = "generator." if is_generator else f"judges.{name}."
    schema = _GENERATOR_SCHEMA if is_generator else _JUDGE_SCHEMA
    _check_table(table, prefix, schema, required=("protocol", "urls"))
    prompt_file, variable = table.get("prompt_file"), table.get("api_key_env")
    return BackendConfig(
        name=name,
        protocol=table["protocol"],
        urls=tuple(table["urls"]),
        is_generator=is_generator,
        model=table.get("model"),
        api_key=variable and _read_api_key(variable, f"{prefix}api_key_env"),
        prompt=prompt_file and _read_text(directory / Path(prompt_file).expanduser()),
        default_for=tuple(table["default_for"]) if "default_for" in table else None,
        max_concurrency=table.get("max_concurrency"),
        request=table.get("request", {}),
    )


def _read_api_key(variable: str, key: str) -> str:
    if not (variable.isidentifier() and variable.isupper()) and variable not in os.environ:
        raise StartupError(f"{key} must be the name of an environment variable, not the key itself")
    api_key = os.environ.get(variable, "").strip()
    if not api_key:
        raise StartupError(f"{key} names {variable}, which is not set")
    if not (api_key.isascii() and api_key.isprintable()):
        raise StartupError(f"{key} names {variable}, whose value must be printable ASCII")
    return api_key
