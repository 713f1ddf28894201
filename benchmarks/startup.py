"""The time of `secondsite --help` and of the demo."""

import tempfile

from common import command, seconds

print(f"--help: {seconds(lambda: command('--help'), 7):.2f} s")
with tempfile.TemporaryDirectory() as folder:
    print(f"demo: {command('demo', '--out', folder)[0]:.0f} s")
