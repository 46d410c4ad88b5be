"""Import the libraries, run a script, and print the seconds that the script took.

python benchmarks/after_imports.py SCRIPT FLAGS
"""

import runpy
import sys
import time

from nibbletune.cli import libraries


def main() -> None:
    sys.argv.pop(0)
    with libraries.prepared(verbose=False):  # Both contenders get this way of importing, and its settings.
        started = time.perf_counter()
        status = runpy.run_path(sys.argv[0])["main"]()
        print(time.perf_counter() - started)
    sys.exit(status)


if __name__ == "__main__":
    main()
