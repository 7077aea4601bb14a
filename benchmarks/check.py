"""The speed that `check` reports, to the program's own, and its memory after many steps, to that after few."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_DIFFERENCE, MOST_GROWTH = 0.1, 1.02
_TURNS, _STEPS = 3, 200
_PROGRAM = """
import sys, time, psutil, torch
from torch import nn

device, width, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if device == "sim":
    from pytest_amdgpu.backends.sim import open_device
    open_device()
torch.set_num_threads(1)
model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU()))).to(device)
optimizer, data, times = torch.optim.AdamW(model.parameters()), torch.randn(64, width), []
for step in range(steps):
    start = time.perf_counter()
    loss = model(data.to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    times = [*times[-99:], time.perf_counter() - start]
    if step == steps // 10:
        early = psutil.Process().memory_info().rss
print("figures", 100 / sum(times), psutil.Process().memory_info().rss / early)
"""


def _figures(folder: Path, *command: object) -> list[float]:
    done = subprocess.run([sys.executable, *map(str, command)], cwd=folder, capture_output=True, text=True, check=True)
    return [float(word) for word in done.stdout.partition("figures")[2].split()[:2]]


def _checked(folder: Path, width: int, steps: int) -> list[float]:
    command = ("-m", "pytest_amdgpu", "check", "--amd-backend=sim", f"--steps={2 * steps}", "train.py")
    growth = _figures(folder, *command, "cuda", width, steps)[1]
    [cell] = json.loads((folder / "amd-report/matrix.json").read_bytes())["cells"]
    return [cell["metrics"]["steps_per_second"], growth]


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("train.py").write_text(_PROGRAM)
        ratios = []
        for width in (16, 512):
            turns = [
                _checked(folder, width, _STEPS)[0] / _figures(folder, "train.py", "sim", width, _STEPS)[0]
                for _ in range(_TURNS)
            ]
            ratios.append(statistics.median(turns))
            print(f"layers of {width}: the reported speed is {ratios[-1]:.2f} times the program's own")
        growth = _checked(folder, 16, 10 * _STEPS)[1]
    print(f"after {10 * _STEPS} steps the process holds {growth:.3f} times what it did after {_STEPS}")
    return int(growth > MOST_GROWTH or any(abs(ratio - 1) > MOST_DIFFERENCE for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
