"""`python -m farcall` is the `farcall` command."""

import sys

from farcall.cli import main

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(main())
