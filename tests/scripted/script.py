"""Scripted reply types and the rules that select a reply."""

import asyncio
import itertools
import time
from dataclasses import dataclass

PLAY, HANG, DROP = object(), object(), object()


@dataclass
class Cut:
    text: str


@dataclass
class Fail:
    status: int
    message: str = "scripted failure"
    param: str | None = None
    retry_after: str | None = None
    code: str | None = None


@dataclass
class Finish:
    """A reply whose choice has these fields, such as another `finish_reason`."""

    fields: dict
    text: str = ""


@dataclass
class Sleep:
    seconds: float
    then: object = PLAY


@dataclass
class YesProbability:
    """A one-token reply with the probability `yes` of "Yes"."""

    yes: float


class Gate:
    def __init__(self, then=PLAY):
        self.then = then
        self.arrived = 0
        self.is_open = False

    def wait(self, calls=1, timeout=60):
        wait_until(lambda: self.arrived >= calls, timeout)

    def release(self):
        self.is_open = True

    async def wait_for_release(self):
        self.arrived += 1
        while not self.is_open:  # polled, so that one gate can serve several servers' loops
            await asyncio.sleep(0.01)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after timeout={timeout} s"
        time.sleep(0.01)


class Script:
    def __init__(self):
        self._rules = []

    def on(self, substring, *replies, role=None):
        self._rules.append((substring, role, iter(replies)))

    def always(self, substring, reply, role=None):
        self._rules.append((substring, role, itertools.repeat(reply)))

    def clear(self):
        self._rules = []

    def next_reply(self, text, role=None):
        for substring, rule_role, replies in reversed(self._rules):
            if substring in text and rule_role in (None, role):
                for reply in replies:
                    return reply
        return PLAY
