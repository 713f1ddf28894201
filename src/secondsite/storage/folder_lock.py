from filelock import FileLock as FileLock  # MOVED

from secondsite.storage.run_folder import LOCK as LOCK  # MOVED
from secondsite.storage.run_folder import locked as locked  # MOVED
