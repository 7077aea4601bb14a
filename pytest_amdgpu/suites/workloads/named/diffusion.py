"""diffusers' UNets and autoencoders, with inputs from their own configuration."""

from typing import Any

import torch

from pytest_amdgpu.suites.workloads.named.capacity import require_memory
from pytest_amdgpu.suites.workloads.named.example import BATCH_SIZE, Example, Underivable, noise, pictures
from pytest_amdgpu.suites.workloads.named.names import NamedModel

_KNOWN = ("UNet2DModel", "UNet2DConditionModel", "AutoencoderKL", "AutoencoderTiny", "VQModel")
_LAYER_COUNTS = ("layers_per_block", "transformer_layers_per_block")
_LARGEST_SIDE, _PROMPT_TOKENS, _TIME_IDS = 64, 77, 6


def load(named: NamedModel, config: dict[str, Any], subfolder: str | None) -> Example:
    import diffusers

    if (class_name := config.get("_class_name")) not in _KNOWN:
        raise Underivable(f"the inputs of a {class_name} can't be derived from its configuration.")
    kind = getattr(diffusers, class_name)
    if named.layers:
        config = config | {name: named.layers for name in _LAYER_COUNTS if name in config}
    require_memory(lambda: kind.from_config(config))
    model = kind.from_config(config) if named.layers else kind.from_pretrained(named.name, subfolder=subfolder)
    notes = [f"Of the pipeline, only its {subfolder} is tested."] if subfolder else []
    return Example(model, (), _inputs(model.config, "UNet" in class_name), notes, bool(named.layers))


def _inputs(config: Any, is_denoiser: bool) -> dict[str, Any]:
    size = config.get("sample_size") or _LARGEST_SIDE
    side = min(size if isinstance(size, int) else size[0], _LARGEST_SIDE)
    inputs: dict[str, Any] = {"sample": pictures(config.in_channels, side, side)}
    if is_denoiser:
        inputs["timestep"] = torch.full((BATCH_SIZE,), 500)
    if width := config.get("cross_attention_dim"):
        inputs["encoder_hidden_states"] = noise(_PROMPT_TOKENS, width if isinstance(width, int) else width[0])
    if config.get("addition_embed_type") == "text_time":  # SDXL
        pooled = config.projection_class_embeddings_input_dim - _TIME_IDS * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {"text_embeds": noise(pooled), "time_ids": noise(_TIME_IDS)}
    return inputs
