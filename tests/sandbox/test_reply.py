from hypothesis import given, settings
from hypothesis import strategies as st

from rubricd.sandbox import Limits, Reply
from rubricd.sandbox.reply import MAX_ERROR_CHARS, ProcessResult, make_reply
from rubricd.sandbox.wire import pack_answer

LIMITS = Limits(output_chars=40)
TEXT = st.text("a\0\n\xfe\xff中😀", max_size=40)
fast_settings = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@fast_settings
@given(st.lists(st.binary(max_size=200) | st.just(b"\xfe"), max_size=4))
def test_any_bytes_give_a_well_formed_reply(fields):
    answer = b"".join(field + b"\xff" for field in fields)
    reply = make_reply(ProcessResult(answer, 0, 0, False), LIMITS)
    assert reply.ok == (reply.error is None)
    for text, limit in ((reply.stdout, 40), (reply.result, 40), (reply.error, MAX_ERROR_CHARS)):
        assert len((text or "").encode().decode()) <= limit


@fast_settings
@given(TEXT, st.none() | TEXT)
def test_text_within_the_limit_is_unchanged(stdout, result):
    answer = pack_answer(stdout.encode(), result, None, LIMITS)
    assert make_reply(ProcessResult(answer, 0, 0, False), LIMITS) == Reply(
        True, stdout, result, None
    )
