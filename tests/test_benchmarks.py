"""The benchmarks are too slow to run here, but they must keep up with the code that they import."""

import subprocess
import sys
from pathlib import Path


def test_every_benchmark_imports():
    folder = Path(__file__).parents[1] / "benchmarks"
    names = sorted(path.stem for path in folder.glob("*.py") if path.name != "peer.py")  # needs TRL
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
