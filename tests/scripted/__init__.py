"""An OpenAI-compatible mock model server that returns scripted text and validates each request.

In a test
---------

    with Scripted(dialect="0.33") as model:   # or "0.18" or "sglang"
        ...                                   # pass model.url, which ends in /v1, to the service

Leaving the block fails the test if any request violated a model's protocol (see `checks.py`). With
a shared server, call `model.verify()` after each test. `Settings` lists the options: an API key,
the served models, disabled parsers and so on. They can be changed while the server runs, as in
`model.settings.api_key = "other"`.

As a process
------------

    python -m tests.scripted --port 8001 --no-record     # --help lists the rest

It prints its URL once it listens. `GET /scripted` gives its counts and violations as JSON, and
`POST /scripted` changes its settings. Each violation also goes to stderr, and makes the exit status
1 after SIGTERM.

Default replies
---------------

One server implements every role, and infers the role from the request.

    generator   Two hard rules and then one principle. Every rubric is unique.
    judge       ReVeR's verdict.
    grader      Huatuo's list of booleans.
    checklist   One token, with the log-probabilities of yes and no.
    all_items   A JSON verdict, for a prompt with the default one's <Conversation> and
    per_item    <Rubric_items> or <Rubric_item> tags. To `per_item`, every item is the first.
    other       A short answer, or a tool call if tools are declared.

All judges agree, and their verdict depends only on the answer and each criterion:
`compute_item_scores(answer, rubric)` and `compute_expected_score(answer, rubric)` compute it.
Directives in the answer (for the generator, in the prompt) change the reply:

    [[scores 1 0 95]]         These scores, in order, with the last repeated for further items. A
                              checklist question has no item number, so there the first number in
                              the criterion is used instead, and a score of 1 means P(yes) near 1.
    [[scores 1 1 90 | 0 1 5]] Successive judgments of this answer cycle through these groups.
    [[tool]], [[tool 2]]      The judge first makes one tool call, or two in two turns.
    [[sleep 0.5]]             Each call takes this many seconds.
    [[hang]]                  The server never responds.
    [[fail 503]]              Each call gets this HTTP status.
    [[babble]]                The model writes prose with no verdict or rubric in it.

Scripting
---------

    model.on("substring", first, second)            # one reply per call, then the default
    model.always("substring", reply, role="judge")  # every call
    model.clear()                                   # remove the rules

A rule applies to calls whose messages contain the substring ("" matches all). The newest rule has
priority. A reply is one of these:

    "thinking</think>answer"   Raw model output, including markup. The server parses it as its
                               dialect would, losses included. `think`, `format_tool_call`,
                               `format_verdict` and `format_rubric` build common outputs.
    Cut("text")                The same, with the token limit reached at its end.
    Fail(503, "message")       An HTTP error.
    Finish({"finish_reason": "abort"})   A reply with these fields in its choice.
    DROP                       The connection closes with no answer.
    HANG                       No response until the caller disconnects.
    Sleep(0.5, then=reply)     A delay.
    gate = Gate(then=reply)    Blocks calls. `gate.wait(n)` returns once n have arrived, and
                               `gate.release()` unblocks them and all later calls.
    PLAY                       The default reply, and the default for `then`.
    lambda call: reply         Decided from the `Call`.

Inspection
----------

    model.calls                      Every chat request as a `Call`, unless `record=False`.
    model.find("text", role=None)    The calls that contain the text.
    model.counts["judge"]            Calls by role, also when nothing is recorded.
    model.paths["/v1/models"]        Requests by path.
    model.in_flight, model.peak      The current and maximum concurrent call counts.
    model.aborted                    Calls whose caller disconnected first.
    model.wait(lambda: ...)          Waits until the condition holds, and fails after 60 s.

A token is four bytes of UTF-8 or one control marker. `tests/contract` compares the dialects with
the real vLLM.
"""

from tests.scripted.call import Call
from tests.scripted.roles import (
    compute_expected_score,
    compute_item_scores,
    format_json_verdict,
    format_rubric,
    format_tool_call,
    format_verdict,
    think,
)
from tests.scripted.script import DROP, HANG, PLAY, Cut, Fail, Finish, Gate, Sleep
from tests.scripted.server import Scripted
from tests.scripted.settings import DIALECTS, Model, Settings

__all__ = [
    "DIALECTS",
    "DROP",
    "HANG",
    "PLAY",
    "Call",
    "Cut",
    "Fail",
    "Finish",
    "Gate",
    "Model",
    "Scripted",
    "Settings",
    "Sleep",
    "compute_expected_score",
    "compute_item_scores",
    "format_json_verdict",
    "format_rubric",
    "format_tool_call",
    "format_verdict",
    "think",
]
