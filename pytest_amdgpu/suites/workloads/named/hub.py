"""Finds which library a model on the Hugging Face hub, or in a folder, belongs to."""

import json
from pathlib import Path
from typing import Any

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.suites.workloads.named import diffusion, transformers_models, vision
from pytest_amdgpu.suites.workloads.named.example import Example
from pytest_amdgpu.suites.workloads.named.names import NamedModel

_DENOISERS = ("unet", "transformer")


def from_hub(named: NamedModel) -> Example:
    config = _read(named.name, "config.json")
    if config is None:
        pipeline = _read(named.name, "model_index.json") or {}
        if not (part := next((part for part in _DENOISERS if part in pipeline), None)):
            raise SetupError(
                "it has no config.json or model_index.json, so it is no model of transformers or diffusers."
            )
        return diffusion.load(named, _read(named.name, f"{part}/config.json") or {}, part)
    if "_class_name" in config:
        return diffusion.load(named, config, None)
    if "pretrained_cfg" in config and "model_type" not in config:
        return vision.from_timm(config["architecture"] if named.layers else f"hf_hub:{named.name}")
    return transformers_models.load(named, config)


def _read(repository: str, file: str) -> dict[str, Any] | None:
    if Path(repository).is_dir():
        path = Path(repository, file)
    else:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(repository, file))
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise SetupError(
                f"it is no folder, and the hub does not give it ({type(error).__name__}). Check the name and the "
                "connection; for a gated model, run `hf auth login`."
            ) from None
    return dict(json.loads(path.read_bytes())) if path.is_file() else None
