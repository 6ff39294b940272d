"""`python -m shardwin`."""

import sys

from shardwin.cli import main

if __name__ == "__main__":
    sys.exit(main())
