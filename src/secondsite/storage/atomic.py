from secondsite.storage.writing import remove_partial_files as remove_partial_files  # MOVED
from secondsite.storage.writing import require_replaceable as require_replaceable  # MOVED
from secondsite.storage.writing import require_writable as require_writable  # MOVED
from secondsite.storage.writing import write_files as write_files  # MOVED
