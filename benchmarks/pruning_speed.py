"""Time the whole (n, r) grid on simulated features, against a literal version of the algorithm.

The literal loop would run for hours. Its time is estimated as the median of five evaluations
times the number of evaluations that the paper's algorithm makes. Beside each ratio of wall times
is that of CPU times, which other load changes little. For that one, set OMP_NUM_THREADS=1, or the
literal loop is charged for BLAS threads that only wait.
"""

import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import peak_memory, seconds
from literal_pruning import score

from secondsite import GreedyFeaturePruner
from secondsite.parallel import in_threads
from secondsite.pruning.search import fewest_groups
from secondsite.pruning.selectors import GROUP_SIZES, MIN_KEEPS


def problem(rows, width, outputs=1, several_labels=False):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(outputs, width)) / width**0.5
    Z = rng.normal(size=(rows, width))
    logits = 2 * Z @ weight.T + rng.logistic(size=(rows, outputs))
    y = logits > 0 if several_labels else logits[:, 0] > 0 if outputs == 1 else logits.argmax(1)
    return Z, y, (weight, np.zeros(outputs))


def whole_grid(Z, y, head):
    """Return a fit that trains on 7/8 of the rows and tunes on 1/8, as in a 70/10/20 split."""
    cut = len(Z) * 7 // 8
    return lambda: GreedyFeaturePruner(head).fit(Z[:cut], y[:cut], (Z[cut:], y[cut:]))


def wall_and_cpu(work, repeats):
    """Return the median wall time and the median CPU time of all threads."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        times.append((seconds(work), time.process_time() - start))
    return np.median(times, 0)


def literal_seconds(Z, y, head):
    cut, width = len(Z) * 7 // 8, Z.shape[1]
    one = wall_and_cpu(lambda: score(Z[:cut], y[:cut], head, np.arange(width) % 2 == 0), 5)
    groups = [(math.ceil(width / n), n) for n in GROUP_SIZES]
    return one * sum(2 * S - fewest_groups(r, width, n) + 1 for S, n in groups for r in MIN_KEEPS)


def sorts_alone(rows, width):
    """Time only the sorts that the grid needs, two for each group, on every core."""
    scores = np.random.default_rng(0).normal(size=(16, 2, rows // 2))
    batches = range(sum(2 * math.ceil(width / n) for n in GROUP_SIZES) // 16)
    sorting = seconds(lambda: in_threads(lambda _: scores.copy().sort(), batches), 5)
    return sorting - seconds(lambda: in_threads(lambda _: scores.copy().size, batches), 5)


def ratios():
    for outputs in (1, 5):  # the first runs compile the kernels
        whole_grid(*problem(200, 8, outputs))()
    for name, shape in {
        "8 labels": (8, True),
        "5 classes": (5, False),
        "binary": (1, False),
    }.items():
        data = problem(7155, 2152, *shape)  # 6,260 training rows
        ours, cpu = wall_and_cpu(whole_grid(*data), 5 if name == "binary" else 3)
        peer, peer_cpu = literal_seconds(*data)
        print(f"{name}: {ours:.2f} s, literal {peer:,.0f} s: {peer / ours:,.0f}×")
        print(f"{name}, CPU time: {cpu:.2f} s, literal {peer_cpu:,.0f} s: {peer_cpu / cpu:,.0f}×")
    print(f"binary: {ours / sorts_alone(6260, 2152):.1f}× the time of the sorts alone")
    print(
        f"ten times the rows: {seconds(whole_grid(*problem(71_550, 2152)), 3) / ours:.1f}× the time"
    )


FIRST_CALL = """
import time, numpy as np
Z = np.random.default_rng(0).normal(size=(200, 8))
times = [time.perf_counter()]
from secondsite import GreedyFeaturePruner
for _ in range(2):
    times.append(time.perf_counter())
    GreedyFeaturePruner((Z[:1], [0]), 1, 0).fit(Z, Z[:, 0] > 0)
imported, first, second = np.diff([*times, time.perf_counter()])
print(f"import {imported:.2f} s; first call {first - second:.2f} s more than the second")
"""

MAPPED = """
import sys, numpy as np
from secondsite import GreedyFeaturePruner
Z = np.load(sys.argv[1], mmap_mode="r")
rng = np.random.default_rng(1)
weight = rng.normal(size=(1, 2048)) / 45
y = Z @ weight[0].astype(np.float32) + rng.logistic(size=len(Z)) > 0
GreedyFeaturePruner((weight, [0])).fit(Z[:500_000], y[:500_000], (Z[500_000:], y[500_000:]))
"""


def mapped():
    with tempfile.TemporaryDirectory() as folder:
        path, rng = Path(folder) / "Z.npy", np.random.default_rng(0)
        with path.open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (550_000, 2048)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(55):
                file.write(rng.random((10_000, 2048), np.float32) - 0.5)
        wall, memory = peak_memory(sys.executable, "-c", MAPPED, path)
        memory -= path.stat().st_size / 1e9
        print(f"500,000 × 2,048: {wall:.0f} s, {memory:.2f} GB beyond the input")


if "--mapped" in sys.argv:
    mapped()
else:
    ratios()
    subprocess.run([sys.executable, "-c", FIRST_CALL], check=True)
