"""Run a command, and print the peak memory of each of its processes with mapped files not counted. Linux only.

python benchmarks/peak_memory.py python export_hf_checkpoint.py
"""

import contextlib
import sys
import time

import psutil


def main() -> int:
    started, command, peaks = time.monotonic(), psutil.Popen(sys.argv[1:]), dict[psutil.Process, int]()
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [command, *command.children(recursive=True)]
            for _ in range(50):
                for process in family:
                    memory = process.memory_info()
                    peaks[process] = max(peaks.get(process, 0), memory.rss - memory.shared)
                time.sleep(0.01)
    sizes = ", ".join(f"{peak / 2**30:.2f}" for peak in peaks.values() if peak > max(peaks.values()) / 4)
    print(f"peak GiB by process: {sizes}; {time.monotonic() - started:.0f} s", file=sys.stderr)
    return command.returncode


if __name__ == "__main__":
    sys.exit(main())
