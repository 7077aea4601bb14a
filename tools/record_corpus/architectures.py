"""The architectures that are recorded, and what each is asked to do: a training step, and inference."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.suites.calls.corpus import MODEL_DTYPE
from pytest_amdgpu.suites.workloads.named.transformers_models import _adjust

Inputs = Callable[[int], dict[str, Any]]
"""Gives a model's arguments for a batch size."""
Architecture = Callable[[], tuple[nn.Module, Inputs]]

_TRAINING_BATCH, _TOKENS, _AUDIO_SAMPLES = 2, 512, 160_000
_LAYERS = 4
"""Further layers repeat the calls of the first ones."""


def exercise(model: nn.Module, inputs: Inputs) -> None:
    """A training step, then inference on one example, and then a language model's next token."""
    outputs = [x for x in tensors_in(_plain(model.train()(**inputs(_TRAINING_BATCH)))) if x.requires_grad]
    outputs[0].backward(torch.zeros_like(outputs[0]))
    with torch.no_grad():
        given = inputs(1)
        if "labels" not in given:
            model.eval()(**given)
        elif cache := getattr(model.eval()(given["input_ids"], use_cache=True), "past_key_values", None):
            model(_ids(1, 1), past_key_values=cache, use_cache=True)


def _plain(output: Any) -> Any:
    return output.to_tuple() if hasattr(output, "to_tuple") else output


def _floats(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=getattr(torch, MODEL_DTYPE))


def _ids(*shape: int) -> Tensor:
    return torch.randint(5, 100, shape)


def _taking(model: nn.Module, *shapes: tuple[int, ...]) -> tuple[nn.Module, Inputs]:
    """For a model whose first arguments are float tensors of these shapes, less the batch."""
    names = list(inspect.signature(model.forward).parameters)
    return model, lambda batch: {name: _floats(batch, *shape) for name, shape in zip(names, shapes, strict=False)}


# timm and torchvision

_TIMM = """
beit_base_patch16_224 botnet26t_256 cait_xxs24_224 coat_lite_mini coatnet_0_rw_224 convit_small convmixer_768_32
convnext_base convnextv2_tiny crossvit_small_240 cspdarknet53 davit_tiny deit3_base_patch16_224 densenet121 dla34 dpn68
edgenext_small efficientformer_l1 efficientformerv2_s0 efficientnet_b0 efficientvit_b1 efficientvit_m2
eva02_base_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_tiny ghostnet_100 halonet26t hgnetv2_b0 hiera_tiny_224
hrnet_w18_small inception_next_tiny inception_v4 lambda_resnet26t levit_128 mambaout_tiny maxvit_tiny_tf_224
mixer_b16_224 gmlp_s16_224 mixnet_m mobilenetv4_conv_medium mobileone_s1 mobilevit_s mobilevitv2_100 mvitv2_tiny
nest_tiny nextvit_small dm_nfnet_f0 pit_s_224 poolformer_s12 caformer_s18 pvt_v2_b2 rdnet_tiny regnety_032
repghostnet_100 repvgg_a2 repvit_m1_1 res2net50_26w_4s resnest50d resnet50 resnetv2_50x1_bit rexnet_100
selecsls42b sequencer2d_s
seresnext50_32x4d skresnet18 swin_base_patch4_window7_224 swinv2_tiny_window8_256 tf_efficientnetv2_s tiny_vit_11m_224
tnt_s_patch16_224 tresnet_m twins_svt_small visformer_small vit_base_patch16_224 vit_large_patch14_dinov2 volo_d1_224
ese_vovnet39b xception41 xcit_tiny_12_p16_224
"""
_PICTURE, _CLIP = (3, 224, 224), (3, 16, 224, 224)
_TORCHVISION = {
    **dict.fromkeys(("alexnet", "vgg16", "googlenet", "squeezenet1_1", "shufflenet_v2_x1_0", "resnet18"), (_PICTURE,)),
    **dict.fromkeys(("mobilenet_v2", "mobilenet_v3_large", "mnasnet1_0", "wide_resnet50_2"), (_PICTURE,)),
    **dict.fromkeys(("deeplabv3_resnet50", "fcn_resnet50", "lraspp_mobilenet_v3_large"), ((3, 520, 520),)),
    **dict.fromkeys(("r3d_18", "mc3_18", "r2plus1d_18"), ((3, 16, 112, 112),)),
    **dict.fromkeys(("s3d", "mvit_v2_s", "swin3d_t"), (_CLIP,)),
    "inception_v3": ((3, 299, 299),),
}


def _timm(name: str) -> tuple[nn.Module, Inputs]:
    import timm

    model: Any = timm.create_model(name)
    return _taking(model, model.pretrained_cfg["input_size"])


def _torchvision(name: str) -> tuple[nn.Module, Inputs]:
    from torchvision.models import get_model, get_model_builder

    has_backbone = "weights_backbone" in inspect.signature(get_model_builder(name)).parameters
    return _taking(get_model(name, **({"weights_backbone": None} if has_backbone else {})), *_TORCHVISION[name])


# transformers. A model type's default configuration has the sizes of one published checkpoint.

_TRANSFORMERS = {
    "AutoModelForCausalLM": """
        llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj
        gpt_bigcode gpt_oss opt bloom falcon mpt olmo olmo2 olmoe stablelm starcoder2 cohere granite glm4 codegen xglm
        biogpt persimmon smollm3 exaone4 deepseek_v3 lfm2 helium recurrent_gemma""",
    "AutoModel": """
        bert roberta distilbert albert electra deberta deberta-v2 modernbert mpnet mobilebert convbert squeezebert
        roformer xlnet layoutlm nystromformer canine t5 mt5 longt5 bart mbart pegasus marian m2m_100
        blenderbot clip siglip blip vit deit beit dinov2 swin swinv2 convnext segformer dpt glpn yolos detr cvt
        vit_mae vitdet whisper wav2vec2 hubert wavlm data2vec-audio sew unispeech wav2vec2-conformer
        audio-spectrogram-transformer speech_to_text moonshine encodec dac videomae timesformer vivit""",
}


_AS_PUBLISHED = {"roberta": {"max_position_embeddings": 514}}


def _transformers(auto_class: str, model_type: str) -> tuple[nn.Module, Inputs]:
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **_AS_PUBLISHED.get(model_type, {}))
    _adjust(config, _LAYERS)
    config.apply_spec_augment = False  # its masks are random, and so would their calls' sizes be
    model = getattr(transformers, auto_class).from_config(config)
    takes = inspect.signature(model.forward).parameters
    names = [model.main_input_name] if isinstance(model.main_input_name, str) else list(model.main_input_name)
    if "pixel_values" in takes and "input_ids" in takes:
        names = ["input_ids", "pixel_values"]
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    if "CausalLM" in auto_class:
        names.append("labels")
    return model, lambda batch: {name: _transformers_input(name, config, batch) for name in names}


def _transformers_input(name: str, config: Any, batch: int) -> Tensor:
    if name in ("input_ids", "labels", "decoder_input_ids"):
        positions = getattr(getattr(config, "text_config", config), "max_position_embeddings", 0)
        most = _TOKENS // 4 if name == "decoder_input_ids" else _TOKENS
        return _ids(batch, positions if 0 < positions < most else most)
    if name == "pixel_values":
        source = getattr(config, "vision_config", config)
        size = getattr(source, "image_size", 512)
        frames = [source.num_frames] if hasattr(source, "num_frames") else []
        return _floats(batch, *frames, 3, *((size, size) if isinstance(size, int) else size))
    if hasattr(config, "input_feat_per_channel"):
        return _floats(batch, 1000, config.input_feat_per_channel)
    if name == "input_features":
        return _floats(batch, config.num_mel_bins, 2 * config.max_source_positions)
    if hasattr(config, "num_mel_bins"):
        return _floats(batch, config.max_length, config.num_mel_bins)
    return _floats(batch, *([1] if hasattr(config, "codebook_size") else []), _AUDIO_SAMPLES)


# diffusers. Each row has a class, what its configuration changes, and its inputs' shapes less the batch.

_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
}
_FEW = {"num_layers": 2}
_TEXT = "encoder_hidden_states"
_DIFFUSERS: dict[str, tuple[str, dict[str, Any], dict[str, tuple[int, ...]]]] = {
    "sd15_unet": ("UNet2DConditionModel", {"cross_attention_dim": 768}, {"sample": (4, 64, 64), _TEXT: (77, 768)}),
    "sdxl_unet": ("UNet2DConditionModel", _SDXL, {"sample": (4, 128, 128), _TEXT: (77, 2048)}),
    "sd_vae": ("AutoencoderKL", _VAE, {"sample": (3, 512, 512)}),
    "ldm_unet": ("UNet2DModel", {}, {"sample": (3, 64, 64)}),
    "controlnet": (
        "ControlNetModel",
        {"cross_attention_dim": 768},
        {"sample": (4, 64, 64), _TEXT: (77, 768), "controlnet_cond": (3, 512, 512)},
    ),
    "text_to_video_unet": ("UNet3DConditionModel", {}, {"sample": (4, 16, 32, 32), _TEXT: (77, 1024)}),
    "sd3": (
        "SD3Transformer2DModel",
        _FEW | {"num_attention_heads": 24, "caption_projection_dim": 1536},
        {"hidden_states": (16, 128, 128), _TEXT: (333, 4096), "pooled_projections": (2048,)},
    ),
    "flux": (
        "FluxTransformer2DModel",
        _FEW | {"num_single_layers": 2},
        {"hidden_states": (4096, 64), _TEXT: (512, 4096), "pooled_projections": (768,)},
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        _FEW | {"caption_channels": 4096, "use_additional_conditions": False},
        {"hidden_states": (4, 128, 128), _TEXT: (120, 4096)},
    ),
    "sana": ("SanaTransformer2DModel", _FEW, {"hidden_states": (32, 32, 32), _TEXT: (300, 2304)}),
    "auraflow": (
        "AuraFlowTransformer2DModel",
        {"num_mmdit_layers": 2, "num_single_dit_layers": 2},
        {"hidden_states": (4, 64, 64), _TEXT: (256, 2048)},
    ),
    "cogvideox": ("CogVideoXTransformer3DModel", _FEW, {"hidden_states": (13, 16, 60, 90), _TEXT: (226, 4096)}),
    "wan": ("WanTransformer3DModel", _FEW, {"hidden_states": (16, 21, 60, 104), _TEXT: (512, 4096)}),
    "wan_vae": ("AutoencoderKLWan", {}, {"sample": (3, 5, 480, 832)}),
    "ltx_video_vae": ("AutoencoderKLLTXVideo", {}, {"sample": (3, 9, 512, 704)}),
    "stable_audio_vae": ("AutoencoderOobleck", {}, {"sample": (2, 442_368)}),
}


def _diffusers(name: str) -> tuple[nn.Module, Inputs]:
    import diffusers

    class_name, config, shapes = _DIFFUSERS[name]
    model = getattr(diffusers, class_name)(**config)
    takes = inspect.signature(model.forward).parameters

    def inputs(batch: int) -> dict[str, Any]:
        given: dict[str, Any] = {key: _floats(batch, *shape) for key, shape in shapes.items()}
        if "img_ids" in takes:
            given |= {"img_ids": _floats(shapes["hidden_states"][0], 3), "txt_ids": _floats(shapes[_TEXT][0], 3)}
        return given | ({"timestep": _ids(batch)} if "timestep" in takes else {}) | {"return_dict": False}

    return model, inputs


def architectures() -> Iterator[tuple[str, Architecture]]:
    """Each one's name, such as `timm/resnet50`, and the function that builds it."""
    for auto_class, model_types in _TRANSFORMERS.items():
        yield from ((f"transformers/{name}", partial(_transformers, auto_class, name)) for name in model_types.split())
    yield from ((f"diffusers/{name}", partial(_diffusers, name)) for name in _DIFFUSERS)
    yield from ((f"torchvision/{name}", partial(_torchvision, name)) for name in _TORCHVISION)
    yield from ((f"timm/{name}", partial(_timm, name)) for name in _TIMM.split())
