"""Run a function on real processes, forked from this one, as torchrun would start them."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import pickle
import random
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from lightning_dpx import DPXWarning

ROOT = Path(__file__).parent.parent


@dataclass
class Outcome:
    value: Any = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    status: int | None = None


def free_port():
    """Below those that the system hands out, one of which another test's gloo could get before rank 0 listens."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        port = random.SystemRandom().randrange(15_000 + worker % 16, 32_000, 16)  # Each worker has ports of its own.
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def _once_rank_0_listens(rendezvous, url, rank, *args, **kwargs):
    """A rank that dials too early backs off for up to a second, which hundreds of tests would add up."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + 2
    while rank and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address):
            break
        time.sleep(0.005)
    return rendezvous(url, rank, *args, **kwargs)


def around_each_rank(function):
    """Tests on GPUs put their own in its place."""
    return function()


def _rank(function, environment, path):
    gc.freeze()  # Collecting the parent's objects would copy their pages.
    torch.set_num_threads(1)  # After a fork, autograd's threads would race to renew the thread pool.
    torch.distributed.rendezvous = partial(_once_rank_0_listens, torch.distributed.rendezvous)
    os.environ.update(environment)
    outcome, status = Outcome(), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome.value = around_each_rank(function)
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


def _interpret(arguments, environment, inherited):
    """What `python ARGUMENTS` does, in a forked process that has torch imported already."""
    for descriptor in _descriptors() - inherited:  # Popen returns once its own pipe is closed.
        with contextlib.suppress(OSError):
            os.close(descriptor)
    gc.freeze()
    atexit._clear()
    os.environ.update(environment)
    sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    status = 0
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException as error:
        sys.last_value, status = error, 1
        traceback.print_exc()
    atexit._run_exitfuncs()
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(status)


def _descriptors():
    listed = map(int, os.listdir("/dev/fd"))
    return {descriptor for descriptor in listed if os.path.exists(f"/dev/fd/{descriptor}")}


def start_script(*arguments, fresh=False, **options):
    """A launch in a session of its own, so that everything it starts can be found.

    The first process is forked, which saves its imports, unless `fresh` asks for a new interpreter.
    """
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **options.pop("env", {})}
    arguments = list(map(str, arguments))
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    if not fresh:
        settings["preexec_fn"] = partial(_interpret, arguments, environment, _descriptors())
    return subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True, **settings | options)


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
