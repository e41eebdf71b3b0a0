"""A verifiers taskset, read from tasks.json, and a harness that runs the policy's tool calls."""

import json
from pathlib import Path

import verifiers.v1 as vf
from openai import AsyncOpenAI
from shell_tool import shell
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.configs.taskset import TasksetConfig
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

__all__ = ["Tasks", "ToolLoop"]


class Data(vf.TaskData):
    rubrics: list[dict] | None = None


class Task(vf.Task[Data]):
    pass


class Tasks(vf.Taskset[Task, TasksetConfig]):
    def load(self):
        rows = json.loads(Path("tasks.json").read_text())
        return [Task(Data(**row), self.config.task) for row in rows]


class ToolLoop(Harness[HarnessConfig]):
    """verifiers' own harnesses install their packages as they start."""

    APPENDS_SYSTEM_PROMPT = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            messages = [{"role": "user", "content": data.prompt}]
            tools = [{"type": "function", "function": {"name": "shell", "parameters": {}}}]
            while True:
                reply = await client.chat.completions.create(
                    model=ctx.model, messages=messages, tools=tools
                )
                if not (calls := reply.choices[0].message.tool_calls):
                    break
                # Rewriting every earlier turn makes each request a new branch of the trace.
                for message in messages:
                    if message["role"] == "assistant":
                        message["content"] += " (summarized)"
                messages.append(reply.choices[0].message.model_dump(exclude_none=True))
                messages[-1].setdefault("content", "")
                for call in calls:
                    result = shell(**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return ProgramResult(exit_code=0, stdout="", stderr="")
