"""Prompt texts and their loader.

`huatuo_grading.txt` is the input format of FreedomIntelligence's HuatuoGPT-3-Grader-8B, byte for
byte from its model card. The other texts are ours.
"""

from importlib import resources


def read_prompt(name: str) -> str:
    """Returns the text of `{name}.txt` in this package."""
    return (resources.files(__name__) / f"{name}.txt").read_text(encoding="utf-8")
