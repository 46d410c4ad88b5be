"""Run a command, and print the peak memory of each of its processes with mapped files not counted. Linux only.

python benchmarks/peak_memory.py python export_hf_checkpoint.py
"""

import contextlib
import sys
import time

import psutil

_SAMPLE_SECONDS = 0.01
_SAMPLES_A_LISTING = 50  # Listing a process's children is slow, so it is done only this often.


def watch(command: psutil.Popen) -> list[int]:
    """Wait for a command to end. Returns the peak bytes of each of its processes."""
    peaks: dict[psutil.Process, int] = {}
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [command, *command.children(recursive=True)]
            for _ in range(_SAMPLES_A_LISTING):
                for process in processes:
                    memory = process.memory_info()
                    peaks[process] = max(peaks.get(process, 0), memory.rss - memory.shared)
                time.sleep(_SAMPLE_SECONDS)
    return list(peaks.values())


def main() -> int:
    started = time.monotonic()
    command = psutil.Popen(sys.argv[1:])
    peaks = watch(command)
    large_peaks = [peak for peak in peaks if peak > max(peaks) / 4]  # Not those of small helper processes.
    sizes = ", ".join(f"{peak / 2**30:.2f}" for peak in large_peaks)
    print(f"peak GiB by process: {sizes}; {time.monotonic() - started:.0f} s", file=sys.stderr)
    return command.returncode


if __name__ == "__main__":
    sys.exit(main())
