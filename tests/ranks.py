"""Run a function on real processes, forked from this one, as torchrun would start them."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from lightning_dpx import DPXWarning

ROOT = Path(__file__).parent.parent


@dataclass
class Outcome:
    value: Any = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    status: int | None = None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(function, environment, path):
    os.environ.update(environment)
    outcome, status = Outcome(), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome.value = function()
        except SystemExit as exit:
            status = exit.code
        except BaseException:
            outcome.error, status = traceback.format_exc(), 1
    outcome.warnings = [str(each.message) for each in caught if each.category is DPXWarning]
    path.write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(status)


def outcomes(function, processes=1, *, environment=None, timeout=90):
    """What became of each rank. `environment(rank)` replaces the variables that mark a process as a rank."""
    port = str(free_port())
    environment = environment or (lambda rank: {"LOCAL_RANK": str(rank)} if processes > 1 else {})
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / str(rank) for rank in range(processes)]
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=_rank,
                args=(function, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **environment(rank)}, path),
            )
            for rank, path in enumerate(paths)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(process.is_alive() for process in ranks):
            time.sleep(0.01)
        hung = [rank for rank, process in enumerate(ranks) if process.is_alive()]
        for process in ranks:
            process.kill()
            process.join()
        results = [pickle.loads(path.read_bytes()) if path.exists() else Outcome() for path in paths]
    assert not hung, f"ranks {hung} hung; the others said: {[each.error for each in results]}"
    for result, process in zip(results, ranks):
        result.status = process.exitcode
    return results


def succeeded(results):
    for rank, result in enumerate(results):
        assert result.status == 0, f"rank {rank} ended with {result.status}:\n{result.error}"
    return results


def on_ranks(function, processes=1, **options):
    return [result.value for result in succeeded(outcomes(function, processes, **options))]


def assert_all_fail(results, *phrases):
    for result in results:
        assert result.error, f"a rank ended with {result.status} and no error"
        for phrase in phrases:
            assert phrase in result.error, result.error


def start_script(*arguments, **options):
    """A true launch, in a session of its own so that everything it starts can be found."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **options.pop("env", {})}
    command = [sys.executable, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, start_new_session=True, **{**streams, **options})


def survivors(process):
    alive = []
    for other in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                alive.append(other)
    return alive


def finish(process, timeout=200):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        for other in survivors(process):
            with contextlib.suppress(psutil.Error):
                other.kill()
    return process.returncode, output


def run_script(*arguments, status=0, **options):
    code, output = finish(start_script(*arguments, **options))
    assert code == status, output
    return output
