"""Loads the prompts that ReVeR was tuned on, or the built-in ones for general models."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rubricd import prompts
from rubricd.errors import RubricdError

BUILTIN = "builtin"
GENERATOR_FILE = "prompts/rubric_generator_prompt.txt"
JUDGE_FILE = "prompts/judge_system_prompt.txt"
REFERENCE_FILE = "rever.py"

BUILTIN_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "python",
            "description": (
                "Run a Python program for an exact check, such as a count or a pattern match. "
                "Returns what it prints and the value of its last expression."
            ),
            "parameters": {
                "type": "object",
                "properties": {"code": {"type": "string", "description": "The program."}},
                "required": ["code"],
            },
        },
    }
]


class PromptsError(RubricdError):
    """ReVeR's prompts cannot be loaded from the configured source."""


@dataclass(frozen=True)
class ReverPrompts:
    generator: str
    judge: str
    tools: list[Any]


def load_rever_prompts(source: str) -> ReverPrompts:
    """`source` is `builtin`, a directory or a Hugging Face Hub repository."""
    if source == BUILTIN:
        return ReverPrompts(
            prompts.read_prompt("builtin_rubric"),
            prompts.read_prompt("builtin_judge"),
            BUILTIN_TOOLS,
        )
    try:
        directory = Path(source) if Path(source).is_dir() else _download_prompts(source)
        generator = (directory / GENERATOR_FILE).read_text(encoding="utf-8-sig")
        judge = (directory / JUDGE_FILE).read_text(encoding="utf-8-sig")
        _check_slots(generator)
        return ReverPrompts(
            generator, judge, _parse_tools(directory / REFERENCE_FILE) or BUILTIN_TOOLS
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise PromptsError(
            f"cannot load ReVeR's prompts from {source}: {' '.join(str(error).split())}\n"
            f"Set --rever-prompts to a directory that contains {GENERATOR_FILE} and {JUDGE_FILE}, "
            f"or to `{BUILTIN}` for a general model."
        ) from error


def _download_prompts(repository: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import

    filenames = [GENERATOR_FILE, JUDGE_FILE, REFERENCE_FILE]
    return Path(snapshot_download(repository, allow_patterns=filenames))


def _check_slots(template: str) -> None:
    try:
        formatted = template.format(instruction="\0", context="")
    except (LookupError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{GENERATOR_FILE} has an unmatched brace or an unknown slot ({error})"
        ) from error
    if "\0" not in formatted:
        raise ValueError(f"{GENERATOR_FILE} has no {{instruction}} slot")


def _parse_tools(reference_path: Path) -> list[Any] | None:
    """Returns the literal value of `PYTHON_TOOLS`. The file is parsed, never executed."""
    if not reference_path.exists():
        return None
    for node in ast.parse(reference_path.read_bytes(), reference_path.name).body:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id="PYTHON_TOOLS")], value=ast.expr() as value)
                | ast.AnnAssign(target=ast.Name(id="PYTHON_TOOLS"), value=ast.expr() as value)
            ):
                try:
                    return list(ast.literal_eval(value))
                except ValueError:
                    return None
    return None
