"""A recorded chat request and the fields parsed from it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

from tests.scripted import tokens

ZERO_WIDTH = "\u200b"
LABEL = re.compile(r"\s*\[(Hard Rule|Principle)\]$")
GRADING = re.compile(
    r"<Conversation>\n(?P<conversation>.*)\n</Conversation>\n\n## Rubrics\n"
    r"<Rubric_items>\n(?P<items>.*)\n</Rubric_items>",
    re.DOTALL,
)
QUESTION = re.compile(
    r"<Conversation>\n(?P<conversation>.*)\n</Conversation>\s+[\w ]+: (?P<criterion>.*)\n.",
    re.DOTALL,
)
# The general judges' default prompts, and the part of a prompt file that a test must keep.
GENERAL_ITEMS = re.compile(r"<Rubric_item(s?)>\n(?P<items>.*)\n</Rubric_item\1>", re.DOTALL)
GENERAL_CONVERSATION = re.compile(
    r"<Conversation>\n(?P<conversation>.*)\n</Conversation>", re.DOTALL
)
GENERAL_ITEM = re.compile(
    r"^(?:\d+\. )?\[(Hard Rule|Principle|[-\d.e]+)\] (.*?)(?: \(For this item, .*)?$", re.MULTILINE
)
POINTS_ITEM = re.compile(r"(?:^|\n)\d+\. \([+-][\d.e+-]+pts\) ")


@dataclass
class Call:
    body: dict
    headers: dict
    prompt: str = ""  # as the chat template renders it
    status: int | None = None  # the HTTP status, once answered
    aborted: bool = False
    is_hosted: bool = False

    @property
    def messages(self):
        return self.body["messages"]

    @cached_property
    def text(self):
        """The content of all its messages."""
        return "\n".join(message.get("content") or "" for message in self.messages)

    @property
    def controls(self):
        """The control tokens in its prompt."""
        return tokens.find_control_tokens(self.prompt)

    @property
    def sampling(self):
        names = "temperature", "top_p", "top_k", "presence_penalty", "max_tokens", "regex"
        return {name: self.body.get(name) for name in names}

    @property
    def is_forced(self):
        """Whether the request sets `continue_final_message`."""
        return bool(self.body.get("continue_final_message"))

    @property
    def turn(self):
        """The number of assistant messages in the request."""
        return sum(message["role"] == "assistant" for message in self.messages)

    @cached_property
    def role(self):
        first = self.messages[0]
        if self.body.get("logprobs"):
            return "checklist"
        if first["role"] == "system" and '"rubric_id"' in self.text:
            return "judge"
        if first["content"].startswith("Score the assistant's response"):
            return "grader"
        if match := GENERAL_ITEMS.search(self.text):
            return "all_items" if match[1] else "per_item"
        return "generator" if "<rubric>" in self.text else "other"

    @cached_property
    def task(self):
        """The judge's JSON message."""
        return json.loads(self.messages[1]["content"])

    @cached_property
    def answer(self):
        """The text under judgment. For the generator, the whole message."""
        if self.role == "judge":
            return self.task["response"]
        patterns = {"grader": GRADING, "checklist": QUESTION}
        patterns |= dict.fromkeys(("all_items", "per_item"), GENERAL_CONVERSATION)
        if pattern := patterns.get(self.role):
            return pattern.search(self.text)["conversation"].rpartition("\nassistant: ")[2]
        return self.text

    @cached_property
    def criteria(self):
        """What the answer is judged on. Those of a typed rubric end in their labels."""
        if self.role == "judge":
            return [item["criterion"] for item in self.task["rubrics"]]
        if self.role == "grader":
            return POINTS_ITEM.split(GRADING.search(self.text)["items"])[1:]
        if self.role in ("all_items", "per_item"):
            items = GENERAL_ITEM.findall(GENERAL_ITEMS.search(self.text)["items"])
            return [f"{text} [{label}]" if label[0].isalpha() else text for label, text in items]
        return [QUESTION.search(self.text)["criterion"]] if self.role == "checklist" else []
