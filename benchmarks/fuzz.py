"""Many seeds of the tests' damaged inputs, with each reader's slowest case and the peak memory.

fuzz.py [SEEDS [CASE...]]
"""

import logging
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import common  # noqa: F401, it finds the tests
from fuzzing import CASES

from secondsite import InputError

logging.disable()
warnings.simplefilter("error")
seeds, faults = int(sys.argv[1]) if len(sys.argv) > 1 else 3000, Counter()
resource.setrlimit(resource.RLIMIT_DATA, (8 * 10**9, resource.RLIM_INFINITY))
for case in (case for case in CASES if case.__name__ in sys.argv[2:] or len(sys.argv) < 3):
    outcomes, times = Counter(), []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            try:
                case(Path(folder), random.Random(seed))
                outcomes["read"] += 1
            except InputError:
                outcomes["refused"] += 1
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in a library is no Exception
                own = [f for f in traceback.extract_tb(error.__traceback__) if "site-p" not in f[0]]
                place = f"{Path(own[-1].filename).name}:{own[-1].lineno} {type(error).__name__}"
                outcomes["faults"] += 1
                faults[place] += 1
                if faults[place] == 1:
                    print(
                        f"  seed {seed}, {place}: {' '.join(str(error).split())[:150]}", flush=True
                    )
            times.append((time.process_time() - start, seed))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    slowest = "{:.1f} s (seed {})".format(*max(times[10:]))  # the first import and compile
    print(f"{case.__name__}: {dict(outcomes)}; at most {slowest}; {memory:.2f} GB", flush=True)
sys.exit(bool(faults))
