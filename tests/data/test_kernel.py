import subprocess
import sys

PROGRAM = """
import sys
from secondsite.parallel import in_threads, kernel

@kernel
def double(x):
    return 2 * x

@kernel
def quadruple(x):
    return double(double(x))

assert double.uncompiled(3) == 6 and "numba" not in sys.modules
assert in_threads(quadruple, range(4)) == [0, 4, 8, 12]
compiled = quadruple._compiled
assert compiled.targetoptions["nogil"]
print(compiled.stats.cache_misses.total(), compiled.stats.cache_hits.total())
"""


def test_a_kernel_loads_numba_when_called_and_is_cached_with_the_kernels_that_it_calls(tmp_path):
    program = tmp_path / "kernels.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-W", "error", program]
    compiled_and_loaded = [subprocess.check_output(command, text=True).split() for _ in range(2)]
    assert compiled_and_loaded == [["1", "0"], ["0", "1"]]
