"""`python -m secondsite`."""

from secondsite.cli import main

main()
