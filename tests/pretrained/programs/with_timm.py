import timm
import torch
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, NativeScaler

model = timm.create_model("test_efficientnet", num_classes=10)
model = model.to("cuda", memory_format=torch.channels_last)
optimizer, average, scaler = create_optimizer_v2(model, "adamw", 1e-3), ModelEmaV3(model), NativeScaler()
for step in range(4):
    pictures, labels = torch.randn(8, 3, 64, 64).cuda(non_blocking=True), torch.randint(10, [8]).cuda()
    with torch.autocast("cuda", torch.float16):
        loss = torch.nn.functional.cross_entropy(model(pictures), labels)
    optimizer.zero_grad()
    scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters())
    average.update(model, step)
with torch.inference_mode():
    print(average.module(pictures).softmax(-1).topk(3).indices.shape)
