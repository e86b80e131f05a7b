"""Stop runs at random moments, start them again on other device counts, and compare their ends with unbroken runs.

    python tests/soak.py [--kills 20] [--draws 300] [--programs 1000] [--seed 0] [--no-operators]

--kills is for one true script, killed again and again. --draws is for jobs with drawn settings and callbacks.
Last, the global view's rules meet all of torch's operator samples, and the view runs random programs.
It takes minutes, so pytest does not collect it.
"""

import argparse
import logging
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch
from ranks import ROOT, finish, run_script, start_script, survivors
from restarts import assert_ends_as_unbroken, draw
from view import operators, programs

JOB = ROOT / "tests" / "scripts" / "job.py"


def drawn_jobs(seeds):
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    failed, said = [], 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                _, restarted = assert_ends_as_unbroken(draw(seed), folder)
                said += any("half-way" in warning for warning in restarted["warnings"])
            except AssertionError as error:
                failed.append(seed)
                print(f"Draw {seed} failed: {draw(seed)}\n{error}", flush=True)
    print(f"Of {len(seeds)} drawn jobs, {len(failed)} failed, and {said} warned that they had only a half-done step.")
    assert not failed, failed


def repeated_kills(arguments):
    dice, environment = random.Random(arguments.seed), {"EPOCHS": str(4 * arguments.kills), "PAUSE": "0.05"}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run_script(JOB, "dpx_ddp", 1, env={**environment, "PAUSE": "0"})
        unbroken = torch.load("result.pt")
        os.mkdir("broken")
        os.chdir("broken")
        devices = 0
        for kill in range(arguments.kills):
            devices = dice.choice([count for count in (1, 2, 3) if count != devices])
            strategy, before = dice.choice(["dpx_ddp", "dpx_ddp", "dpx_dp"]), set(Path("saved").glob("*.ckpt"))
            process = start_script(JOB, strategy, devices, env=environment)
            while set(Path("saved").glob("*.ckpt")) <= before:
                assert process.poll() is None, finish(process)
                time.sleep(0.01)
            time.sleep(dice.uniform(0, 0.5))
            signum, victims = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]), survivors(process)
            victim = dice.choice(victims) if signum == signal.SIGKILL else psutil.Process(process.pid)
            victim.send_signal(signum)
            status, _ = finish(process, 30)
            assert status != 0, "The run ended before it was killed."
            print(
                f"{kill + 1}: {strategy} on {devices}, {signum.name}, status {status}, left {os.listdir('saved')}",
                flush=True,
            )
        run_script(JOB, "dpx_ddp", 2, env={**environment, "PAUSE": "0"})
        gap = max((value - unbroken[key]).abs().max().item() for key, value in torch.load("result.pt").items())
        print(f"The furthest weight is {gap:.1e} from the unbroken run's.")
        assert gap < 1e-9


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--draws", type=int, default=300)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-operators", action="store_true")
    given = parser.parse_args()
    drawn_jobs(range(given.seed, given.seed + given.draws))
    if given.kills:
        repeated_kills(given)
    if not given.no_operators:
        found = operators.check(seed=given.seed)
        print(
            f"Of {found.compared} sliced operator samples, {len(found.failures)} failed. {found.skipped} were skipped."
        )
        assert not found.failures, "\n".join(found.failures)
    for kind in ("ddp", "dp") if given.programs else ():
        agreeing, failures = programs.check(kind, range(given.seed, given.seed + given.programs))
        print(f"Of {given.programs} random programs under dpx_{kind}, {agreeing} agree, and {len(failures)} failed.")
        assert not failures, "\n".join(failures)
