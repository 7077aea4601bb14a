"""An ordinary CUDA training script. It knows nothing of pytest-amdgpu."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2))
        self.head = nn.Linear(8 * 13 * 13, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images).flatten(1))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--amp", action="store_true")
    options = parser.parse_args()
    assert torch.cuda.is_available()
    data = TensorDataset(torch.randn(2048, 1, 28, 28), torch.randint(10, (2048,)))
    loader = DataLoader(data, batch_size=32, shuffle=True, num_workers=1, pin_memory=True)
    model = Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    scaler = torch.amp.GradScaler("cuda", enabled=options.amp)
    for epoch in range(100):
        for images, labels in loader:
            with torch.autocast("cuda", enabled=options.amp):
                loss = nn.functional.cross_entropy(model(images.cuda(non_blocking=True)), labels.cuda())
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
