"""What `exec` costs on `sim` with DirectML's built-in rules: for an op that has no rule, and for a ResNet18 step."""

import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_amdgpu.workarounds import directml
from pytest_amdgpu.workarounds.rules import Workarounds, write_workarounds

MOST = {"an op with no rule": 1.05, "a ResNet18 step": 1.1}
_TURNS = 3
_PROGRAM = """
import sys, time, timeit, torch, torchvision

device = sys.argv[1]
if device == "sim":
    from pytest_amdgpu.backends.sim import open_device
    open_device()
torch.set_num_threads(1)
model = torchvision.models.resnet18(num_classes=10).to(device)
optimizer, small = torch.optim.AdamW(model.parameters(), 1e-4), torch.ones(8).to(device)
x, y = torch.randn(16, 3, 64, 64), torch.randint(10, [16])

def step():
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()

print(*(min(timeit.repeat(work, timer=time.process_time, number=number, repeat=repeat))
        for work, number, repeat in ((small.tanh, 200, 30), (step, 1, 5))))
"""


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_PROGRAM)
        write_workarounds(Path(folder, "amd-workarounds.json"), Workarounds(backend="sim", rules=directml.RULES))

        def seconds(*words: str) -> list[float]:
            done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, check=True)
            return [float(number) for number in done.stdout.split()]

        turns = [
            (seconds("train.py", "sim"), seconds("-m", "pytest_amdgpu", "exec", "train.py", "cuda"))
            for _ in range(_TURNS)
        ]
    ratios = {
        name: min(ours[n] for _, ours in turns) / min(plain[n] for plain, _ in turns) for n, name in enumerate(MOST)
    }
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f} times as long, where at most {MOST[name]} is allowed")
    return any(ratio > MOST[name] for name, ratio in ratios.items())


if __name__ == "__main__":
    sys.exit(main())
