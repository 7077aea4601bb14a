import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

unet = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(32, 32),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    cross_attention_dim=32,
)
scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
vae = AutoencoderKL(block_out_channels=(32,))
pipeline = StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, requires_safety_checker=False)
pipeline.to("cuda")
prompt = torch.randn(1, 8, 32, device="cuda")
generator = torch.Generator("cuda").manual_seed(0)
[image] = pipeline(
    prompt_embeds=prompt, negative_prompt_embeds=-prompt, num_inference_steps=12, generator=generator
).images
print(image.size)
