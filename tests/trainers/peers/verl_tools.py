"""For verl's `multi_turn.function_tool_path`."""

from shell_tool import shell
from verl.tools.function_tool import function_tool

function_tool(shell)
