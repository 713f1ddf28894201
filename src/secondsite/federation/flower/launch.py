"""Run Flower's SuperLink or SuperNode until this process's input closes."""

import os
import signal
import sys
import threading
import time

GRACE_SECONDS = 5


def _stop_with_parent() -> None:
    """Wait until the parent closes our input, as it also does by dying, and then stop."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def main() -> None:
    """Run the SuperNode if the first argument is "node", and otherwise the SuperLink."""
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    if sys.argv.pop(1) == "node":
        from flwr.supernode.cli import flower_supernode

        flower_supernode()
        return
    from flwr.superlink import extensions
    from flwr.superlink.cli import flower_superlink
    from starlette.middleware import Middleware

    from secondsite.federation.flower.access import ControlAccess

    extensions.get_middleware = lambda: (Middleware(ControlAccess),)
    flower_superlink()


if __name__ == "__main__":
    main()
