"""Loads diffusers' UNets, transformers and autoencoders, and derives their inputs from their configuration."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.suites.workloads.named.capacity import require_memory
from pytest_amdgpu.suites.workloads.named.example import BATCH_SIZE, Example, Underivable, noise, pictures
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.named.repository import find_weights

_BLOCK_COUNTS = ("layers_per_block", "transformer_layers_per_block")
_PROMPT_WIDTHS = (
    *("caption_channels", "joint_attention_dim", "text_dim", "text_embed_dim", "cap_feat_dim"),
    "cross_attention_dim",  # last, since a model that has another projects the prompt to this width
)
_LARGEST_SIDE, _LARGEST_PATCHED_SIDE, _PACKED_SIDE, _FRAMES = 64, 32, 8, 2
_PROMPT_TOKENS, _TIME_IDS = 77, 6


def load(named: NamedModel, config: dict[str, Any], subfolder: str | None) -> Example:
    """Builds the diffusers model that a configuration describes, with inputs that it accepts."""
    import diffusers

    kind: Any = getattr(diffusers, str(config.get("_class_name")), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise SetupError(f"this diffusers has no model class {config.get('_class_name')!r}. Upgrade it.")
    if named.layers:
        config = config | {name: named.layers for name in _BLOCK_COUNTS if name in config}
        counts = {name: count for name, count in config.items() if name.endswith("_layers") and type(count) is int}
        config |= {name: min(count, named.layers) for name, count in counts.items()}
    model, are_random = _made(kind, named, config, subfolder)
    notes = [f"Of the pipeline, only its {subfolder} is tested."] if subfolder else []
    return Example(model, (), _working_inputs(model.float().eval()), notes, are_random)


def _made(kind: Any, named: NamedModel, config: dict[str, Any], subfolder: str | None) -> tuple[Any, bool]:
    """The model, and whether its weights are random."""
    from safetensors.torch import load_file

    require_memory(lambda: kind.from_config(config), named.is_timed)
    weights = find_weights(named, "/".join(filter(None, [subfolder, "diffusion_pytorch_model"])))
    if not (weights.are_random or weights.file):
        return kind.from_pretrained(named.repository, subfolder=subfolder), False
    model = kind.from_config(config)
    if weights.file:
        model.load_state_dict(load_file(weights.file))
    return model, weights.are_random


def _working_inputs(model: Any) -> dict[str, Any]:
    """A configuration does not say how the latents are laid out, so each usual layout is tried on the CPU."""
    takes = inspect.signature(model.forward).parameters
    errors = []
    needs = [name for name, parameter in takes.items() if parameter.default is parameter.empty]
    for latents in _latents(model.config, is_unet="sample" in takes):
        offered = _conditions(model, latents, is_rescaled="img_ids" in takes or "img_shapes" in takes)
        offered |= {name: value for name, value in _fillers(model.config).items() if name in needs}
        inputs = {next(iter(takes)): latents} | {name: offered[name] for name in takes if name in offered}
        try:
            with torch.no_grad():
                model(**inputs)
            return inputs
        except Exception as error:
            errors.append(error)
    raise Underivable(
        f"the inputs of a {type(model).__name__} can't be derived from its configuration ({errors[0]!r:.200})."
    )


def _latents(config: Any, is_unet: bool) -> Iterator[Tensor]:
    largest = _LARGEST_SIDE if is_unet else _LARGEST_PATCHED_SIDE
    size, channels = config.get("sample_size") or largest, config.get("in_channels") or 3
    side = min(size if isinstance(size, int) else size[0], largest)
    yield pictures(channels, side, side)
    yield noise(_PACKED_SIDE**2, channels)  # patches that are already packed into a sequence
    video = pictures(channels, _FRAMES, _PACKED_SIDE, _PACKED_SIDE)
    yield video
    yield video.transpose(1, 2).contiguous()


def _conditions(model: Any, latents: Tensor, is_rescaled: bool) -> dict[str, Any]:
    """Every input that the configuration describes, under the names that models give it.

    The numbers are exact in half precision, since a sinusoidal embedding would magnify their rounding.
    `is_rescaled` says that the model multiplies the time by 1000 itself.
    """
    config, half_way = model.config, torch.full((BATCH_SIZE,), 0.5)
    offered: dict[str, Any] = {"timestep": half_way if is_rescaled else torch.full((BATCH_SIZE,), 500), "t": half_way}
    tokens = config.get("max_text_seq_length") or _PROMPT_TOKENS
    if width := next(filter(None, map(config.get, _PROMPT_WIDTHS)), None):
        prompt = noise(tokens, width if isinstance(width, int) else width[0])
        offered |= dict.fromkeys(("encoder_hidden_states", "cap_feats"), prompt)
    if pooled := config.get("pooled_projection_dim"):
        offered["pooled_projections"] = noise(pooled)
    if config.get("num_class_embeds") or (config.get("num_embeds_ada_norm") and not width):
        offered["class_labels"] = torch.arange(BATCH_SIZE)
    if config.get("guidance_embeds"):
        offered["guidance"] = torch.full((BATCH_SIZE,), 4.0)
    if config.get("addition_embed_type") == "text_time":  # SDXL
        pooled = config.projection_class_embeddings_input_dim - _TIME_IDS * config.addition_time_embed_dim
        offered["added_cond_kwargs"] = {"text_embeds": noise(pooled), "time_ids": noise(_TIME_IDS)}
    elif getattr(model, "use_additional_conditions", False):  # PixArt
        sizes = {"resolution": torch.full((BATCH_SIZE, 2), 1024.0), "aspect_ratio": torch.ones(BATCH_SIZE, 1)}
        offered["added_cond_kwargs"] = sizes
    if latents.dim() == 3:
        offered |= _positions(len(config.get("axes_dims_rope") or ()), tokens)
    return offered


def _fillers(config: Any) -> dict[str, Tensor]:
    """Inputs that change nothing, for the models that insist on them."""
    mask = torch.ones(BATCH_SIZE, config.get("max_text_seq_length") or _PROMPT_TOKENS, dtype=torch.bool)
    sizes = dict.fromkeys(("original_size", "target_size"), torch.full((BATCH_SIZE, 2), 1024.0))
    return {"encoder_attention_mask": mask, "crop_coords": torch.zeros(BATCH_SIZE, 2), **sizes}


def _positions(axes: int, tokens: int) -> dict[str, Any]:
    """Where each packed patch lies, in the forms that models take."""
    patches = torch.zeros(_PACKED_SIDE**2, max(axes, 3))
    patches[:, 1:3] = torch.cartesian_prod(*[torch.arange(float(_PACKED_SIDE))] * 2)
    frame = {"num_frames": 1, "height": _PACKED_SIDE, "width": _PACKED_SIDE}
    shapes = [[tuple(frame.values())]] * BATCH_SIZE
    return {"img_ids": patches, "txt_ids": torch.zeros(tokens, axes), "img_shapes": shapes, **frame}
