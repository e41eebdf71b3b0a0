"""Set one engine's arguments in rubricd.toml, keeping its other keys, comments and layout."""

import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from rubricd.batch.output import check_output_directory, open_atomic_write
from rubricd.errors import InputError
from rubricd.runtime.config_file import read_config_file
from rubricd.runtime.engines import Args


def read_engine_args(path: str, engine_name: str) -> Args:
    """Raises unless `path` is writable, and either new or a valid configuration file."""
    check_output_directory(path)
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise InputError(f"-o needs the name of a TOML file, and {path} is not one")
    return read_config_file(path).engine_args.get(engine_name, ()) if os.path.exists(path) else ()


def write_engine_args(path: str, engine_name: str, args: Sequence[str]) -> None:
    """`read_engine_args` must have accepted `path`."""
    text = Path(path).read_bytes().decode("utf-8-sig") if os.path.exists(path) else ""
    document: Any = tomlkit.parse(text.replace("\r\n", "\n"))
    engines = document.setdefault("engines", tomlkit.table(is_super_table=True))
    if engine_name not in engines:
        is_inline = isinstance(engines, InlineTable)
        engines[engine_name] = tomlkit.inline_table() if is_inline else tomlkit.table()
    table = engines[engine_name]
    array = table.setdefault("args", tomlkit.array())
    # Edited in place, since a multi-line array can have a comment on each element.
    kept_count = 0
    while kept_count < len(array):
        if kept_count < len(args) and array[kept_count] == args[kept_count]:
            kept_count += 1
        else:
            del array[kept_count]
    if args[kept_count:] and "\n" in array.as_string():
        array.add_line(*args[kept_count:])  # `extend` can put them inside a trailing comment
    else:
        array.extend(args[kept_count:])
    output = tomlkit.dumps(document)
    if tomllib.loads(output)["engines"][engine_name].get("args") != list(args):
        setting = f"engines.{engine_name}.args"
        raise InputError(f"cannot edit {path}; set {setting} to {json.dumps(list(args))} by hand")
    with open_atomic_write(path) as file:
        file.write((output.replace("\n", "\r\n") if "\r\n" in text else output).encode())
