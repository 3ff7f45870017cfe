"""Print the table of docs/performance.md. The peers need the `benchmark` extra."""

import argparse
import compileall
import os
import tempfile
from pathlib import Path

import haibal_gui
from tests.benchmarks import startup
from tests.benchmarks.timing import run_benchmark


def print_row(label, duration, comparison, requirement, is_met):
    status = "met" if is_met else "**missed**"
    cells = (label, format_duration(duration), comparison, f"{requirement}: {status}")
    print(f"| {' | '.join(cells)} |", flush=True)


def format_duration(duration):
    return f"{duration:,.{2 if duration < 1 else 1 if duration < 100 else 0}f} ms"


def print_comparison(label, duration, peer_duration, *, peer, min_speedup):
    """A `min_speedup` below 1 allows a `duration` longer than the peer's."""
    speedup = peer_duration / duration
    ratio = f"{speedup:.1f}× faster" if speedup >= 1 else f"{1 / speedup:.2f}× as long"
    floor = f"{min_speedup:g}× faster" if min_speedup > 1 else f"within {1 / min_speedup:g}×"
    comparison = f"{peer} {format_duration(peer_duration)} | {ratio}"
    print_row(label, duration, comparison, floor, speedup >= min_speedup)


def report_canvas(divisor):
    for node_count, min_speedup in ((1000 // divisor, 40), (10_000 // divisor, 100)):
        result = run_benchmark("canvases", "haibal", node_count)
        print_comparison(
            f"Pan or zoom with all in view, {node_count:,} nodes",
            result["navigate"],
            run_benchmark("canvases", "NodeGraphQt", node_count)["navigate"],
            peer="NodeGraphQt",
            min_speedup=min_speedup,
        )
    peer_duration = run_benchmark("canvases", "qtpynodeeditor", node_count)["open"]
    label = f"Open {node_count:,} nodes"
    print_comparison(label, result["open"], peer_duration, peer="qtpynodeeditor", min_speedup=20)


def report_shape_inference(divisor):
    node_count = 10_000 // divisor
    result = run_benchmark("shape_inference", node_count)
    for label, duration, min_speedup in (
        (f"Shapes after a local edit, {node_count:,} nodes", result["local"], 100),
        (f"All shapes of {node_count:,} nodes", result["full"], 1 / 3),
    ):
        peer = "onnx.shape_inference"
        print_comparison(label, duration, result["onnx"], peer=peer, min_speedup=min_speedup)


def report_startup(divisor):
    durations = startup.time_shapes_command(run_count=max(5 // divisor, 1))
    label = "`haibal shapes` on ResNet50's JSON"
    print_comparison(label, *durations, peer="Keras load and summary", min_speedup=5)
    durations = startup.time_first_paint(run_count=max(15 // divisor, 1))
    label = "Start to first paint"
    print_comparison(label, *durations, peer="a bare QMainWindow", min_speedup=1 / 3.5)


def report_edits(divisor):
    for node_count, limit in ((2000 // divisor, 100), (10_000 // divisor, 500)):
        blocks = run_benchmark("edits", node_count)
        edit = max(blocks, key=blocks.get)
        label = f"Longest event-loop block, {node_count:,} nodes ({edit})"
        print_row(label, blocks[edit], " | ", f"{limit} ms", blocks[edit] <= limit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smoke test at 1%% of the sizes")
    size_divisor = 100 if parser.parse_args().quick else 1
    # Precompile as an installation does, so that no subprocess times the compiler.
    compileall.compile_dir(Path(haibal_gui.__file__).parent, quiet=1)
    if not os.environ.get("DISPLAY"):
        os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["HAIBAL_DATA"] = os.environ["TMPDIR"] = tempfile.tempdir = directory
        print("| Work | haibal-gui | Peer | Ratio | Floor |\n|---|--:|---|---|---|")
        for report in (report_canvas, report_shape_inference, report_edits, report_startup):
            report(size_divisor)
