"""Real processes that talk over the loopback address."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

LOOPBACK = "127.0.0.1"
COMMAND = [sys.executable, "-m", "mlx_moe.cli"]


def free_ports(count=1):
    """The first of a run, below the range that outgoing connections draw from."""
    while True:
        first = random.SystemRandom().randrange(10000, 30000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for port in range(first, first + count):
                sockets.enter_context(socket.socket()).bind((LOOPBACK, port))
            return first


@contextlib.contextmanager
def started(command, log):
    """The process and its children end with the block."""
    with log.open("w") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            list(map(str, command)), **streams, start_new_session=True
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def on_ranks(ranks, command):
    launcher = "from mlx._distributed_utils.launch import main; main()"
    options = ["--backend", "ring", "--hosts", LOOPBACK, "-n", ranks, "-p", free_ports(ranks)]
    return [sys.executable, "-c", launcher, *options, "--", *command]


def output_of(command, folder):
    """mlx.launch exits with 0 even when its ranks fail, so callers check what they made."""
    with started(command, folder / "log") as process:
        process.wait(300)
    return (folder / "log").read_text()


def rank_results(ranks, job, checkpoint, folder):
    start = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); import models.rank"
    )
    command = [sys.executable, "-c", f"{start}; models.rank.main()", job, checkpoint, folder]
    log = output_of(on_ranks(ranks, command), folder)
    files = [folder / f"{rank}.json" for rank in range(ranks)]
    assert all(file.exists() for file in files), log
    return [json.loads(file.read_text()) for file in files]


def served_answer(command, folder, prompt, tokens):
    """Starts a server, and asks it one question. Returns the answer and the server's output."""
    port, log = free_ports(), folder / "server.log"
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
    body |= {"model": "default_model", "temperature": 0}
    request = urllib.request.Request(
        f"http://{LOOPBACK}:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started([*command, "--host", LOOPBACK, "--port", port], log) as server:
        for _ in range(1200):
            assert server.poll() is None, log.read_text()
            with contextlib.suppress(ConnectionError), socket.create_connection((LOOPBACK, port)):
                break
            time.sleep(0.1)
        with client.open(request, timeout=120) as response:
            return json.load(response)["choices"][0]["message"]["content"], log.read_text()
