"""Runs the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys

ALL = "dense step families tails information head language_model solver nist network"

for name in sys.argv[1:] or ALL.split():
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
