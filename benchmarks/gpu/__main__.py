"""The benchmark alone. It takes the options of the hardware check, whose deadline and workers it needs."""

import sys

from tests.hardware.__main__ import main

sys.exit(main(["--parts", "benchmark", *sys.argv[1:]]))
