"""The environment and the replies of ordinary programs."""

import os
import sys

import pytest

from rubricd.sandbox import Reply

STDLIB_CASES = [
    ("import re; re.findall(r'\\b\\w+\\b', 'é b')", ["é", "b"]),
    ("import json; json.loads(json.dumps({'a': [1]}, indent=1))", {"a": [1]}),
    ("import string; string.Template('$a').substitute(a=string.digits[1])", "1"),
    ("from collections import Counter; Counter('aab').most_common(1)", [("a", 2)]),
    ("import unicodedata; unicodedata.name('\\N{BULLET}')", "BULLET"),
    ("import statistics; statistics.stdev([1, 2, 3])", 1.0),
    ("from datetime import datetime as d; d.strptime('2 May 2020', '%d %B %Y').month", 5),
    ("import datetime; datetime.datetime.now().astimezone().utcoffset().seconds", 0),
    ("import calendar; calendar.month_name[1]", "January"),
    ("from decimal import Decimal; str(Decimal('0.1') * 3)", "0.3"),
    ("from fractions import Fraction; str(Fraction('2/4'))", "1/2"),
    ("import csv, io; list(csv.reader(io.StringIO('a,\"b,c\"')))", [["a", "b,c"]]),
    ("import ast; ast.unparse(ast.parse('x=1'))", "x = 1"),
    ("import difflib; difflib.SequenceMatcher(None, 'ab', 'ac').ratio()", 0.5),
    ("import textwrap; textwrap.wrap('aa bb', 2)", ["aa", "bb"]),
    ("import hashlib; hashlib.sha256(b'').hexdigest()[:8]", "e3b0c442"),
    ("import hashlib; hashlib.new('md5').hexdigest()[:8]", "d41d8cd9"),
    ("import xml.etree.ElementTree as t; t.fromstring('<a><b>c</b></a>').findtext('b')", "c"),
    ("from xml.dom import minidom; minidom.parseString('<a/>').firstChild.tagName", "a"),
    ("import html, html.parser; html.unescape('&eacute;')", "é"),
    ("import zlib, gzip; gzip.decompress(gzip.compress(b'a'))", b"a"),
    ("import base64; base64.b64encode(b'a')", b"YQ=="),
    ("[len('中'.encode(c)) for c in ('gbk', 'shift_jis', 'utf-16', 'idna')]", [2, 2, 4, 7]),
    ("b'\\x93'.decode('cp1252').encode('unicode_escape')", b"\\u201c"),
    ("from urllib.parse import urlparse; urlparse('a://b/c').path", "/c"),
    ("import tomllib; tomllib.loads('a = 1')", {"a": 1}),
    ("import email; email.message_from_string('To: a\\n\\n')['to']", "a"),
    ("import uuid, secrets; uuid.uuid4().version", 4),
    ("import math, cmath, itertools, heapq, bisect, array, struct; math.comb(4, 2)", 6),
    ("import time; time.sleep(0.001); time.process_time() > 0", True),
    ("import logging, pathlib, pprint, typing, enum; pathlib.Path('a.b').suffix", ".b"),
    ("import dataclasses\n@dataclasses.dataclass\nclass A: x: 'int'\nA(1).x", 1),
    ("import pickle\nclass A: x = 1\npickle.loads(pickle.dumps(A())).x", 1),
    ("import traceback\ntry: 1/0\nexcept: result = 'Zero' in traceback.format_exc()", True),
]


@pytest.mark.parametrize(("code", "value"), STDLIB_CASES)
def test_the_standard_library_works(run, code, value):
    assert run(code) == Reply(True, "", repr(value), None)


@pytest.mark.parametrize(
    ("code", "stdout", "result"),
    [
        ("", "", None),
        ("print('a'); 1 + 1", "a\n", "2"),
        ("result = 'x'", "", "'x'"),
        ("result = 1\n2", "", "2"),
        ("result = 1\nprint(result)", "1\n", "1"),
        ("result = 1\nFalse", "", "False"),
        ("result = 1\nimport sys; sys.exit(0)\nresult = 2", "", "1"),
        ("print('a'); exit()", "a\n", None),
        ("if __name__ == '__main__': print('中')", "中\n", None),
        ("x = 2\ndef f(): return x\n[f() for _ in 'a']", "", "[2]"),
        ("import sys; print('a', file=sys.stderr); sys.stdin.read()", "", "''"),
        ("import sys; sys.stdout.reconfigure(encoding='utf-8'); print('é')", "é\n", None),
        ("import sys, io; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print(1)", "1\n", None),
        ("import sys; n = sys.stdout.buffer.write(b'a\\xff\\xfe')", "a\ufffd\ufffd", None),
        ("print('a\\ud800')", "a?\n", None),
    ],
)
def test_output_and_result(run, code, stdout, result):
    assert run(code) == Reply(True, stdout, result, None)


def test_variables_are_passed_unchanged(run):
    text = "'''\"\\n\0\r\n\ud800😀"
    reply = run(
        f"response == {text!r} * 100_000, instruction", response=text * 100_000, instruction="i"
    )
    assert reply.result == "(True, 'i')"


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("def f():\n  1 / 0\nf()", "ZeroDivisionError: division by zero (line 2)"),
        ("x = 1\nassert x == 2", "AssertionError (line 2)"),
        ("x = 1\ny = (", "SyntaxError: '(' was never closed (line 2)"),
        ("import sys; sys.exit(3)", "SystemExit: 3 (line 1)"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt (line 1)"),
        ("raise ValueError('\\ud800')", "ValueError: ? (line 1)"),
        ("raise ValueError('a' * 9000)", f"ValueError: {'a' * 500}... (line 1)"),
        ("class E(Exception): __str__ = None\nraise E", "E (line 2)"),
        ("def f(): f()\nf()", "RecursionError: maximum recursion depth exceeded (line 1)"),
        (
            "import numpy",
            "ModuleNotFoundError: No module named 'numpy'; "
            "the sandbox has only the standard library (line 1)",
        ),
        (
            "import ctypes; ctypes.string_at(0)",
            "RuntimeError: the program crashed (Segmentation fault)",
        ),
        (
            "import os; os._exit(7)",
            "RuntimeError: the program ended with status 7 and no readable reply",
        ),
    ],
)
def test_errors(run, code, error):
    assert run(code) == Reply(False, "", None, error)


@pytest.mark.parametrize("code", ["a = '\0'", "a = '\ud800'"])
def test_source_that_does_not_compile_is_a_program_error(run, code):
    assert run(code).error.startswith(("SyntaxError", "ValueError", "UnicodeEncodeError"))


def test_output_before_an_error_is_kept(run):
    reply = run("import json\nprint('a')\njson.loads('{')")
    assert (reply.ok, reply.stdout) == (False, "a\n")
    assert reply.error.startswith("JSONDecodeError: ") and reply.error.endswith("(line 3)")


@pytest.mark.parametrize("module", ["json", "math", "os", "statistics"])
def test_errors_name_no_host_path(run, module):
    error = run(f"from {module} import nothing").error
    assert error.startswith("ImportError")
    assert os.path.dirname(os.__file__) not in error and f"{sys.base_prefix}/" not in error


def test_each_program_has_its_own_random_seed(run):
    assert len({run("import random; random.getrandbits(64)").result for _ in range(3)}) == 3


@pytest.mark.parametrize("letter", ["a", "😀"])
def test_long_output_is_truncated_with_a_notice(run, letter):
    assert run("print(x * 3999)", x=letter).stdout == letter * 3999 + "\n"
    assert run("print(x * 4000)", x=letter).stdout.endswith("[cut at 4000 characters]")
    reply = run("for _ in range(1000): print(x * 1000)\nx * 10**6", x=letter)
    assert reply.ok
    for text in (reply.stdout, reply.result):
        assert len(text) == 4000 and text.endswith(letter + "\n[cut at 4000 characters]")
