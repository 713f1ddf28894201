"""Run a command that kills itself, with SIGKILL, at its Nth change to a file.

    python faults.py N train twin ...

With N = 0 it runs to its end, and prints how many changes there were.
"""

import os
import signal
import sys

import shortcuts

from secondsite.cli import main
from secondsite.storage import checkpoints

if __name__ == "__main__":
    checkpoints.LEAST_SECONDS, checkpoints.MOST_SHARE = 0.0, float("inf")  # after every epoch
    fatal, changes = int(sys.argv[1]), 0
    out = os.path.abspath(sys.argv[sys.argv.index("--out") + 1])  # noqa: PTH100

    def count(event, arguments):
        global changes
        writes = event == "open" and arguments[1] in ("x", "xb")
        if (writes or event in ("os.rename", "os.remove")) and out in str(arguments[0]):
            changes += 1
            if changes == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    try:
        with shortcuts.rough_fisher(), shortcuts.large_batches(), shortcuts.few_paths():
            main(sys.argv[2:])
    finally:
        print(changes)
