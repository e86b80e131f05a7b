"""Kill a run at random moments, change the device count each time, and compare its end with the unbroken run's.

    python tests/soak.py [--kills 20] [--seed 0]

It takes minutes, so pytest does not collect it.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch
from ranks import ROOT, finish, run_script, start_script, survivors

JOB = ROOT / "tests" / "scripts" / "job.py"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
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
    main()
