"""Finds which library a model belongs to, from its configuration or its bare name."""

import importlib.util
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.suites.workloads.named import diffusion, transformers_models, vision
from pytest_amdgpu.suites.workloads.named.example import Example
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.named.repository import NotOnTheHub, read_config

_DENOISERS = ("unet", "transformer")
_VISION = {
    "torchvision": (vision.torchvision_names, vision.from_torchvision),
    "timm": (vision.timm_names, vision.from_timm),
}
"""In the order in which they are asked for a bare name."""


def from_bare_name(named: NamedModel) -> Example:
    """Takes the model from torchvision, else timm, else the hub."""
    installed = [library for library in (*_VISION, "transformers") if importlib.util.find_spec(library)]
    known: list[str] = []
    for library in (library for library in _VISION if library in installed):
        names, load = _VISION[library]
        known += names(named.name)
        if named.name in known:
            if named.layers:
                raise SetupError(f"only an hf: model can be cut down to a few layers, and this is {library}'s.")
            example = load(named.name)
            example.notes.insert(0, f"It is {library}:{named.name}.")
            return example
    try:
        if "transformers" in installed:
            return from_hub(named)
    except NotOnTheHub:
        pass
    known += [config.parent.name for config in Path().glob("*/config.json")]
    near = unknown_name("model", named.name, dict.fromkeys(known), lists_all=False)
    missing = " ".join(library for library in (*_VISION, "transformers") if library not in installed)
    more = f" For more models, run `pip install {missing}`." if missing else ""
    raise SetupError(f"{near} For a model on the Hugging Face hub, give OWNER/MODEL.{more}")


def from_hub(named: NamedModel) -> Example:
    """Loads a model of transformers, diffusers or timm, from the hub or a folder."""
    config = read_config(named, "config.json")
    if config is None:
        pipeline = {} if named.weights_file else read_config(named, "model_index.json") or {}
        if not (part := next((part for part in _DENOISERS if part in pipeline), None)):
            raise _no_configuration(named)
        return diffusion.load(named, read_config(named, f"{part}/config.json") or {}, part)
    if "_class_name" in config:
        return diffusion.load(named, config, None)
    if "pretrained_cfg" in config and "model_type" not in config:
        return vision.from_timm_repository(named)
    return transformers_models.load(named, config)


def _no_configuration(named: NamedModel) -> SetupError:
    inside = [str(config.parent) for config in sorted(Path(named.repository).glob("*/config.json"))]
    fix = "Put the config.json there, or name a MODULE:FUNCTION that builds the model."
    if inside and not named.weights_file:
        fix = f"Did you mean {' or '.join(inside[:3])}?"
    where = "beside it" if named.weights_file else "in it"
    return SetupError(f"there is no config.json {where}, which would say what model it is. {fix}")
