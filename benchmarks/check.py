"""What `check` costs: as a whole command, for a step with no new call, and in memory after many steps."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MOST_FOR_A_COMMAND = {"resnet18": 2.3, "gpt": 2.7}
MOST_FOR_A_STEP, MOST_GROWTH = 1.3, 1.02
_TURNS, _STEPS = 3, 20
_CHECK = ("-m", "pytest_amdgpu", "check", "--amd-backend=sim")
_PROGRAM = """
import statistics, sys, time, psutil, torch
from torch import nn

device, name, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
if device == "sim":
    from pytest_amdgpu.backends.sim import open_device
    open_device()
torch.set_num_threads(1)

class GPT(nn.Module):
    def __init__(self, width=256, tokens=4096):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
        self.embedding, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.layers = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
        return self.head(self.layers(self.embedding(x), mask, is_causal=True)).flatten(0, 1)

if name == "resnet18":
    import torchvision
    model, x, y = torchvision.models.resnet18(num_classes=10), torch.randn(16, 3, 64, 64), torch.randint(10, [16])
elif name == "gpt":
    model, x, y = GPT(), torch.randint(4096, [4, 128]), torch.randint(4096, [4 * 128])
else:
    model, x, y = nn.Sequential(nn.Linear(16, 16), nn.GELU()), torch.randn(64, 16), torch.randint(16, [64])
model.to(device)
optimizer, times = torch.optim.AdamW(model.parameters(), 1e-4), []
for step in range(steps):
    start = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
    times = [*times[-9:], time.perf_counter() - start]
    if step == steps // 10:
        early = psutil.Process().memory_info().rss
print("figures", statistics.median(times), psutil.Process().memory_info().rss / early)
"""


class Run(NamedTuple):
    seconds: float
    step_seconds: float
    growth: float
    """Of the resident memory, from a tenth of the steps to the last."""


def _run(folder: Path, *command: object) -> Run:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], cwd=folder, capture_output=True, text=True, check=True)
    return Run(time.perf_counter() - start, *map(float, done.stdout.partition("figures")[2].split()[:2]))


def _ratios(folder: Path, model: str) -> tuple[float, float]:
    """To the plain program on the same device: of the whole command, and of a late step."""
    turns = [
        (_run(folder, *_CHECK, "train.py", "cuda", model, _STEPS), _run(folder, "train.py", "sim", model, _STEPS))
        for _ in range(_TURNS)
    ]
    command = statistics.median(checked.seconds / plain.seconds for checked, plain in turns)
    return command, statistics.median(checked.step_seconds / plain.step_seconds for checked, plain in turns)


def main() -> int:
    has_missed = False
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("train.py").write_text(_PROGRAM)
        for model, most in MOST_FOR_A_COMMAND.items():
            command, step = _ratios(folder, model)
            print(f"{model}: the command takes {command:.2f} times the plain program, and a late step {step:.2f} times")
            has_missed |= command > most or step > MOST_FOR_A_STEP
        growth = _run(folder, *_CHECK, "train.py", "cuda", "tiny", 2000).growth
    print(f"after 2,000 steps the process holds {growth:.3f} times what it did after 200")
    return int(has_missed or growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
