import sys

from kvproof.cli import main

sys.exit(main())
