"""Timers and subprocess helpers. All durations are in milliseconds."""

import json
import os
import statistics
import subprocess
import sys
import time


def time_call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1e3


def time_median(function, max_calls=30, timeout_seconds=2):
    """Return the median of at least three calls of `function(call_number)`."""
    samples, deadline = [], time.perf_counter() + timeout_seconds
    while len(samples) < 3 or (len(samples) < max_calls and time.perf_counter() < deadline):
        samples.append(time_call(function, len(samples) + 1))
    return statistics.median(samples)


def run_python(*arguments):
    """Run a new interpreter, and return its standard output."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(f"Exit status {process.returncode}: {command}\n{process.stderr[-2000:]}")
    return process.stdout


def run_benchmark(module_name, *arguments):
    """Run a module of this package in a subprocess, and return what it gave `exit_with_result`."""
    output = run_python("-m", f"{__package__}.{module_name}", *arguments)
    return json.loads(output.splitlines()[-1])


def exit_with_result(result):
    print(json.dumps(result), flush=True)
    os._exit(0)  # Destroying a large scene takes longer than measuring it.


def time_processes(*commands, run_count):
    """Return each command's median. Runs are interleaved, so that load affects all equally."""
    samples = [[time_call(run_python, *command) for command in commands] for _ in range(run_count)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]
