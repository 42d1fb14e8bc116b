"""Starts `wholestep serve` on loopback, on a port that the OS chooses.

As a script, it runs a command with such a server as the device `remote`:

    python tests/remote_support.py python -m pytest ...
"""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TOKEN = secrets.token_hex(16)
SERVE = [sys.executable, "-m", "wholestep", "serve", "--port", "0"]
PATIENCE = 300
"""Seconds after which a test gives up waiting. A working product is never near it."""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.line = process.stdout.readline()
        match = re.search(r" on (127\.0\.0\.1:(\d+))", self.line)
        assert match, self.log()
        self.address, self.port = match[1], int(match[2])
        self.device = f"remote:{self.address}"

    def log(self):
        return self._log.read_text()

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def newest_worker(self):
        return psutil.Process(int(re.findall(r"connected, worker (\d+)", self.log())[-1]))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def serving(*options, device="cpu"):
    command = [*SERVE, "--device", device, *map(str, options)]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        environment = os.environ | {"WHOLESTEP_TOKEN": TOKEN}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
        ) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.kill()


if __name__ == "__main__":
    # Tests leave many loaded programs to the garbage collector, and each is a client.
    with serving("--max-clients", 256) as server:
        variables = {"WHOLESTEP_TOKEN": TOKEN, "WHOLESTEP_REMOTE": server.address}
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | variables).returncode)
