"""Compare `haibal train` with a hand-written PyTorch loop, as whole processes."""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import haibal_gui as hg

PYTORCH_LOOP = """
import numpy as np, torch
from torch import nn
data = np.load("data.npz")
x, y = torch.from_numpy(data["x"]).permute(0, 3, 1, 2).contiguous(), torch.from_numpy(data["y"])
count, size = len(x) * 4 // 5, ((x.shape[2] - 2) // 2 - 2) ** 2
model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(),
    nn.Flatten(), nn.Linear(32 * size, 10),
)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(20):
    for rows in torch.randperm(count).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        print((model(x[count:]).argmax(1) == y[count:]).float().mean())
torch.save(model.state_dict(), "weights.pt")
"""


def write_workload(directory, side):
    rng, diagram = np.random.default_rng(0), hg.Diagram()
    images = rng.random((1_800, side, side, 1), np.float32)
    np.savez(directory / "data.npz", x=images, y=np.arange(len(images)) % 10)
    x = diagram.add("Input", shape=["batch", side, side, 1])
    x = diagram.add("Conv2D", x, filters=16, kernel_size=3, activation="relu")
    x = diagram.add("MaxPooling2D", x)
    x = diagram.add("Conv2D", x, filters=32, kernel_size=3, activation="relu")
    diagram.add("Dense", diagram.add("Flatten", x), units=10, activation="softmax")
    diagram.set_training(data="data.npz", epochs=20)
    hg.save(diagram, directory / "cnn.haibal.json")


def measure_seconds(directory, *arguments):
    """Return the wall time, and the CPU time of the process and its children."""
    start = os.times()
    subprocess.run([sys.executable, *arguments], cwd=directory, check=True, capture_output=True)
    elapsed = np.subtract(os.times(), start)
    return elapsed[4], elapsed[2] + elapsed[3]


def main():
    compileall.compile_dir(Path(hg.__file__).parent, quiet=1)
    for side in (8, 28):
        with tempfile.TemporaryDirectory() as directory:
            write_workload(Path(directory), side)
            commands = ("-m", "haibal_gui", "train", "cnn.haibal.json"), ("-c", PYTORCH_LOOP)
            pairs = [[measure_seconds(directory, *x) for x in commands] for _ in range(3)]
        for clock, (own, peer) in zip(("wall", "CPU"), np.median(pairs, 0).T, strict=True):
            print(f"{side}×{side}, {clock}: {own:.1f} s, loop {peer:.1f} s, {own / peer:.2f}×")


if __name__ == "__main__":
    main()
