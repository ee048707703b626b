"""Run a command, then print the peak memory of each process that ran run_generation.py. For Linux.

python scripts/peak_memory.py deepspeed --num_gpus 2 run_generation.py --device cpu ...
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def kilobytes(process: psutil.Process, field: str) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{field}:")), 0)


def main(command: list[str]) -> int:
    peaks: dict[str, tuple[int, int]] = {}
    with subprocess.Popen(command) as job:
        while job.poll() is None:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError):
                    # A launcher names the script too, but further on.
                    if any(word.endswith("run_generation.py") for word in process.cmdline()[1:3]):
                        rank = process.environ().get("RANK", "0")
                        resident, own = peaks.get(rank, (0, 0))
                        peaks[rank] = (
                            max(resident, kilobytes(process, "VmHWM")),
                            max(own, kilobytes(process, "RssAnon")),
                        )
            time.sleep(0.1)
    for rank, (resident, own) in sorted(peaks.items()):
        print(f"Rank {rank}: {resident * 1024e-9:.2f} GB resident, {own * 1024e-9:.2f} GB without mapped files")
    return job.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
