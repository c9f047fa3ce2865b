"""`python -m warpfuse` is the `warpfuse` command."""

import sys

from ._command import main

if __name__ == "__main__":
    sys.exit(main())
