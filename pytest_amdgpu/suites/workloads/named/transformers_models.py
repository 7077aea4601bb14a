"""transformers' models, with inputs from their own configuration."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.suites.workloads.named.capacity import require_memory
from pytest_amdgpu.suites.workloads.named.example import Example, Underivable, noise, pictures, tokens
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.named.repository import Weights, find_weights

_LAYER_COUNTS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"),
    *("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"),
)
_TEXT = [
    "The house is wonderful, and so is the garden behind it, where we sit on every warm evening in June.",
    "A careful reader will notice that the numbers in the second table do not add up to 100 percent.",
]


def load(named: NamedModel, raw_config: dict[str, Any]) -> Example:
    """Builds the transformers model that a configuration describes, with inputs that it accepts."""
    import transformers

    transformers.logging.set_verbosity_error()
    trust = named.trusts_remote_code
    if raw_config.get("model_type") not in transformers.CONFIG_MAPPING and not (trust and "auto_map" in raw_config):
        if "auto_map" in raw_config:
            raise SetupError("it needs code from its own repository. If you trust that, add --trust-remote-code.")
        raise SetupError(f"this transformers has no model type {raw_config.get('model_type')!r}. Upgrade it.")
    config = transformers.AutoConfig.from_pretrained(named.repository, trust_remote_code=trust)
    _adjust(config, named.layers)
    kind: Any = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if not hasattr(kind, "config_class"):  # the configuration could name anything in the package
        kind = None
    automatic = getattr(transformers, next((n for n in raw_config.get("auto_map", ()) if "Model" in n), "AutoModel"))

    def from_config() -> Any:
        return kind(config) if kind else automatic.from_config(config, trust_remote_code=trust)

    require_memory(from_config, named.is_timed)
    if (weights := find_weights(named, "model")).are_random:
        model, notes = from_config().float(), list[str]()
    else:
        model, notes = _trained(kind or automatic, named, config, weights)
    kept = [
        *(getattr(model, "_keep_in_fp32_modules", None) or ()),
        *(getattr(model, "_keep_in_fp32_modules_strict", None) or ()),
    ]
    return Example(model, (), _inputs(model, named), notes, weights.are_random, kept)


def _trained(kind: Any, named: NamedModel, config: Any, weights: Weights) -> tuple[Any, list[str]]:
    """The model with its weights, and a note if some are missing, which transformers would fill in silently."""
    import transformers
    from safetensors.torch import load_file

    options = {"config": config, "trust_remote_code": named.trusts_remote_code, "output_loading_info": True}
    if hasattr(transformers.PreTrainedModel, "use_kernels"):
        # The hub's kernels are downloaded code, and with them `train()` refuses device types that they don't know.
        options["use_kernels"] = False
    if weights.file:
        if not issubclass(kind, torch.nn.Module):  # an Auto class needs a repository
            with torch.device("meta"):
                kind = type(kind.from_config(config, trust_remote_code=named.trusts_remote_code))
        model, loading = kind.from_pretrained(None, state_dict=load_file(weights.file), **options)
    else:
        model, loading = kind.from_pretrained(named.repository, **options)
    missing, total = sorted(loading["missing_keys"]), len(model.state_dict())
    lack = f"{len(missing)} of the model's {total} tensors, such as {missing[0]}" if missing else ""
    if 2 * len(missing) > total:
        raise SetupError(f"its weights don't fit its config.json: they lack {lack}. Give the pair that go together.")
    return model.float(), [f"The weights lack {lack}, so those are random."] if missing else []


def _adjust(config: Any, layers: int | None) -> None:
    """With its parts, such as a vision tower."""
    settings = vars(config)
    counts = {settings[name] for name in _LAYER_COUNTS if isinstance(settings.get(name), int)}
    for name, value in list(settings.items()):
        if hasattr(value, "model_type"):
            _adjust(value, layers)
        elif name == "use_cache":
            config.use_cache = False
        elif name in ("dtype", "torch_dtype"):  # or the weights would be rounded to that on the way
            settings[name] = torch.float32
        elif layers and name in _LAYER_COUNTS and isinstance(value, int):
            settings[name] = min(value, layers)
        elif layers and name == "depths":
            settings[name] = [min(depth, layers) for depth in value]
        elif layers and name.endswith("_types") and isinstance(value, list) and len(value) in counts:
            settings[name] = value[:layers]


def _inputs(model: Any, named: NamedModel) -> dict[str, Tensor]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if hasattr(config, "vision_config") and not model.can_generate():  # it compares texts with pictures
        names = [name for name in ("input_ids", "pixel_values") if name in takes]
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    return {name: _input(name, config, named) for name in names}


def _input(name: str, config: Any, named: NamedModel) -> Tensor:
    if name in ("input_ids", "decoder_input_ids"):
        text_config = config.get_text_config(decoder=name != "input_ids")
        return _text(named, text_config.vocab_size)
    source = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    if name == "pixel_values":
        size = getattr(source, "image_size", 224)
        frame = pictures(
            getattr(source, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size))
        )
        return torch.stack([frame] * source.num_frames, 1) if hasattr(source, "num_frames") else frame
    if name == "input_features" and hasattr(source, "num_mel_bins"):
        return pictures(source.num_mel_bins, 2 * source.max_source_positions) / 2
    if name == "input_values":
        return noise(source.max_length, source.num_mel_bins) / 2 if hasattr(source, "num_mel_bins") else noise(16000)
    raise Underivable(f"its input {name} can't be derived from its configuration.")


def _text(named: NamedModel, vocabulary: int) -> Tensor:
    """Real text if there is a tokenizer, since random tokens can hide an overflow."""
    import transformers

    with contextlib.suppress(Exception):
        trust = named.trusts_remote_code
        tokenizer = transformers.AutoTokenizer.from_pretrained(named.repository, trust_remote_code=trust)
        rows = tokenizer(_TEXT, truncation=True, max_length=16)["input_ids"]
        if (found := torch.tensor(rows)).max() < vocabulary and len(found.unique()) > 8:
            return found
    return tokens(vocabulary)
