import os
import subprocess
import sys
from pathlib import Path

import secondsite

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


def test_a_kernel_runs_where_no_folder_is_writable(tmp_path):
    """A file stands where each folder would go, since permissions do not bind root."""
    program, blocked = tmp_path / "kernels.py", tmp_path / "__pycache__"
    program.write_text(PROGRAM)
    blocked.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    shown = subprocess.check_output([sys.executable, program], env=os.environ | homes, text=True)
    assert shown.split() == ["1", "0"]


def test_only_one_module_asks_numba_for_a_cache():
    files = Path(secondsite.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "njit" in file.read_text("utf-8")] == ["parallel.py"]
