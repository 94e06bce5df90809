import sys

from outboard.cli import main

sys.exit(main())
