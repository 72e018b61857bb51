"""`python -m regionops`."""

import sys

from regionops.cli import main

if __name__ == "__main__":
    sys.exit(main())
