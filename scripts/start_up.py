"""Time from starting run_generation.py to its first token, over the time to import torch and transformers.

python scripts/start_up.py ARGUMENT...    the arguments are run_generation.py's
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

TURNS = 11


def seconds_until_output(*arguments: str) -> float:
    """Neither side's exit is counted."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE, text=True) as process:
        times = [time.perf_counter() - start for line in process.stdout or () if line.startswith("output")]
    if process.returncode or not times:
        sys.exit(process.returncode or "The run printed no answer.")
    return times[0]


def main() -> None:
    script = str(Path(__file__).parents[1] / "run_generation.py")
    run = [script, *sys.argv[1:], "--prompt", "Hello", "--max_new_tokens", "1", "--log_level", "warning"]
    imports = ["-c", "import torch, transformers; print('output')"]
    seconds_until_output(*run)  # fills the caches
    turns = [(seconds_until_output(*imports), seconds_until_output(*run)) for _ in range(TURNS)]
    importing, starting = map(median, zip(*turns, strict=True))
    ratio = median(ours / theirs for theirs, ours in turns)
    print(f"Medians of {TURNS} turns: imports {importing:.1f} s, first token {starting:.1f} s, ratio {ratio:.2f}x")


if __name__ == "__main__":
    main()
