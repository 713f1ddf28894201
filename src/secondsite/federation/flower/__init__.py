"""Carry messages between hospitals with Flower. This package holds no learning code.

In Flower's terms, the coordinator runs a SuperLink, and each hospital runs a SuperNode that
connects to it. Neither has Flower's SuperExec, the part that installs and runs the code of a run.
"""

import os

from secondsite.federation.flower.processes import QUIET

# Flower reads its settings from the environment, and some of them as soon as it is imported.
for _name in [name for name in os.environ if name.startswith("FLWR_")]:
    del os.environ[_name]
os.environ |= QUIET
