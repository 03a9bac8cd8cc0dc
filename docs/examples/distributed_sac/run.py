"""SAC on Pendulum in four processes, laid out as TF-Agents' distributed training is.

    python run.py

This starts `server.py`, two of `collect.py` and `train.py`, and ends them all when one ends. You
can also start each in a terminal of its own, in any order. They are ordinary programs for Reverb,
but for the line at the top of each that installs the stand-in.
"""

import subprocess
import sys
import time
from pathlib import Path

SCRIPTS = ["server.py", "collect.py", "collect.py", "train.py"]

folder = Path(__file__).parent
processes = [subprocess.Popen([sys.executable, folder / name, *sys.argv[1:]]) for name in SCRIPTS]
try:
    while not (ended := [process for process in processes if process.poll() is not None]):
        time.sleep(0.1)
finally:
    for process in reversed(processes):  # The server goes last, or its clients would raise.
        process.terminate()
        process.wait()
sys.exit(ended[0].returncode)
