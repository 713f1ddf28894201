"""Try many seeds of the tests' generated inputs, and print the slowest case and the peak memory.

fuzz.py [SEEDS [GENERATOR...]]

An input counts as valid if it had to be read and was. Any other is either read or refused.
"""

import logging
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import common  # noqa: F401, it finds the tests
from fuzzing import GENERATORS, outcome

logging.disable()
warnings.simplefilter("error")
seeds, faults = int(sys.argv[1]) if len(sys.argv) > 1 else 3000, Counter()
resource.setrlimit(resource.RLIMIT_DATA, (8 * 10**9, resource.RLIM_INFINITY))
for generate in (g for g in GENERATORS if g.__name__ in sys.argv[2:] or len(sys.argv) < 3):
    outcomes, times = Counter(), []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            try:
                outcomes[outcome(generate, Path(folder), seed)] += 1
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in a library is no Exception
                ours = [
                    f for f in traceback.extract_tb(error.__traceback__) if "site-p" not in f[0]
                ]
                place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno} {type(error).__name__}"
                outcomes["faults"] += 1
                faults[place] += 1
                if faults[place] == 1:
                    print(
                        f"  seed {seed}, {place}: {' '.join(str(error).split())[:150]}", flush=True
                    )
            times.append((time.process_time() - start, seed))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    slowest = "{:.1f} s (seed {})".format(*max(times[10:]))  # the first ten import and compile
    print(f"{generate.__name__}: {dict(outcomes)}; at most {slowest}; {memory:.2f} GB", flush=True)
sys.exit(bool(faults))
