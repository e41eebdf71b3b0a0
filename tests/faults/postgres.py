"""PostgreSQL and PgBouncer on loopback: `with Postgres() as database: database.url`."""

import contextlib
import glob
import os
import shutil
import subprocess
from pathlib import Path

import psycopg

from tests.harness import Process, find_free_port, wait_until


class Postgres(Process):
    def __init__(self):
        initdb = shutil.which("initdb") or max(
            glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None
        )
        assert initdb, "PostgreSQL is missing: run tests/faults/install.sh"
        super().__init__()
        port, data_directory = find_free_port(), self.directory / "data"
        self.port = port
        self.url = f"postgresql://rubricd@127.0.0.1:{port}/postgres"
        user_prefix = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.directory, "nobody")
            user_prefix = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        initdb_command = [
            initdb,
            "-D",
            data_directory,
            "-U",
            "rubricd",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run([*user_prefix, *initdb_command], check=True, capture_output=True, cwd="/")
        server = Path(initdb).with_name("postgres")
        self.command = [
            *user_prefix,
            server,
            "-D",
            data_directory,
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
        ]

    def start(self):
        def accepts_connections():
            if self.popen.poll() is not None:  # processes of a killed server had not exited yet
                super(Postgres, self).start()
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
                return True

        super().start()
        wait_until(accepts_connections, 60)
        return self


class PgBouncer(Process):
    """A transaction pooler in front of `database`. All its clients share one server session."""

    def __init__(self, database):
        executable = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
        assert executable, "PgBouncer is missing: run tests/faults/install.sh"
        super().__init__()
        port, config_path = find_free_port(), self.directory / "pgbouncer.ini"
        self.url = f"postgresql://rubricd@127.0.0.1:{port}/postgres"
        config_path.write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={database.port} user=rubricd\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        user_flags = ["--user=nobody"] if os.geteuid() == 0 else []  # it refuses to run as root
        self.command = [executable, *user_flags, config_path]

    def start(self):
        def accepts_connections():
            assert self.popen.poll() is None, self.log
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
                return True

        super().start()
        wait_until(accepts_connections, 60)
        return self
