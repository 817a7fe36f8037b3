"""What test_trial.py runs in a child. It imports no torch, so that the child starts at once."""

import os
import signal
import subprocess
import sys
import time

from vllm_mhc import errors
from vllm_mhc.kernels import trial


def subject(log, behaviour):
    """Adds a line to `log`, and then behaves as told."""
    with open(log, "a") as file:
        print(os.getpid(), file=file)
    if behaviour == "slow":
        time.sleep(0.5)
    elif behaviour == "hang":  # with a child of its own, as a compiler would be
        subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"])
    elif behaviour == "abort":
        os.write(2, b"aicore exception")
        os._exit(134)
    elif behaviour.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, behaviour))
    elif behaviour != "pass":
        raise getattr(errors, behaviour)("as told")


def attempt(log, behaviour, **key):
    trial.run(f"{__name__}:subject", [str(log), behaviour], key)
