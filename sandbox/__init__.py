"""Run one untrusted Python program in a fresh, confined process.

Three kinds of process take part:

    owner    the caller: `runner`, `handle`, `policy`, `cpus`
    parent   a small interpreter that only forks and reaps: `parent`, `library`
    child    one for each program: `child`, `confine`

The parent and child modules import only each other, `wire` and the standard library, because every
loaded module adds to the cost of a fork.
"""

from rubricd.sandbox.reply import Reply, SandboxUnavailableError
from rubricd.sandbox.runner import Sandbox
from rubricd.sandbox.wire import Limits

__all__ = ["Limits", "Reply", "Sandbox", "SandboxUnavailableError"]
