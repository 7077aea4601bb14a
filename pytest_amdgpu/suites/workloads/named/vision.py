"""timm's and torchvision's models. A name with no tag gets random weights, and so needs no download."""

from pathlib import Path
from typing import Any

from pytest_amdgpu.base.errors import unknown_name
from pytest_amdgpu.suites.workloads.named.example import Example, pictures
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.named.repository import find_weights


def timm_names(like: str) -> list[str]:
    """Lists timm's models, with their tags if `like` has one."""
    import timm

    return list(timm.list_pretrained() if "." in like else timm.list_models())


def torchvision_names(like: str) -> list[str]:
    """Lists torchvision's models, with the names of their weights if `like` has those."""
    from torchvision import models

    names: list[str] = models.list_models()
    if "." not in like:
        return names
    return [f"{name}.{weights}" for name in names for weights in models.get_model_weights(name).__members__]


def from_timm(name: str) -> Example:
    """Builds a timm model by its name, with a batch of images."""
    import timm

    if name not in (known := timm_names(name)):
        raise unknown_name("timm model", name, known)
    return _with_pictures(timm.create_model(name, pretrained="." in name), is_untrained="." not in name)


def from_timm_repository(named: NamedModel) -> Example:
    """Builds a timm model from a Hugging Face repository or a local folder, with a batch of images."""
    import timm

    weights = find_weights(named, "model")
    place = f"{'local-dir' if Path(named.repository).is_dir() else 'hf_hub'}:{named.repository}"
    is_found_by_timm = not (weights.are_random or weights.file)
    model = timm.create_model(place, pretrained=is_found_by_timm, checkpoint_path=str(weights.file or ""))
    return _with_pictures(model, weights.are_random)


def _with_pictures(model: Any, is_untrained: bool) -> Example:
    import timm

    size = timm.data.resolve_model_data_config(model)["input_size"]
    return Example(model, [pictures(*size)], is_untrained=is_untrained)


def from_torchvision(name: str) -> Example:
    """Builds a torchvision model by its name, with a batch that suits its task."""
    from torchvision import models

    if name not in (known := torchvision_names(name)):
        raise unknown_name("torchvision model", name, known)
    architecture, _, weights = name.partition(".")
    builder = models.get_model_builder(architecture)
    task = builder.__module__.split(".")[2]
    options = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    model = builder(weights=weights or None, **options)
    size = getattr(models.get_model_weights(architecture).DEFAULT.transforms(), "crop_size", [224])
    side = size[0]
    inputs = {"video": [pictures(3, 16, side, side)], "optical_flow": [pictures(3, side, side)] * 2}
    return Example(model, inputs.get(task, [pictures(3, side, side)]), is_untrained=not weights)
