"""timm's and torchvision's models. A name with no tag gets random weights, and so needs no download."""

from pytest_amdgpu.base.errors import unknown_name
from pytest_amdgpu.suites.workloads.named.example import Example, pictures


def from_timm(name: str) -> Example:
    import timm

    is_from_hub = name.startswith("hf_hub:")
    if not is_from_hub and not timm.is_model(name):
        raise unknown_name("timm model", name, timm.list_models())
    is_trained = is_from_hub or "." in name
    model = timm.create_model(name, pretrained=is_trained)
    return Example(
        model, [pictures(*timm.data.resolve_model_data_config(model)["input_size"])], is_untrained=not is_trained
    )


def from_torchvision(name: str) -> Example:
    from torchvision import models

    architecture, _, weights = name.partition(".")
    if architecture not in models.list_models():
        raise unknown_name("torchvision model", architecture, models.list_models())
    builder = models.get_model_builder(architecture)
    task = builder.__module__.split(".")[2]
    options = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    model = builder(weights=weights or None, **options)
    size = getattr(models.get_model_weights(architecture).DEFAULT.transforms(), "crop_size", [224])
    side = size[0]
    inputs = {"video": [pictures(3, 16, side, side)], "optical_flow": [pictures(3, side, side)] * 2}
    return Example(model, inputs.get(task, [pictures(3, side, side)]), is_untrained=not weights)
