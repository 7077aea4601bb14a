"""Real pretrained models, which are downloaded, checked as their maintainers would."""

import os
import sys
from pathlib import Path

import pytest

from pytest_amdgpu.suites.workloads.named.defining import named_workload
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.workload import Unavailable

MODEL = (sys.executable, "-m", "pytest_amdgpu", "model", "--amd-backend=sim")
IMPORTS = """
import pytest, timm, torch, transformers as hf
from pytest_amdgpu.backends.sim import open_device as plant

SENTENCE = "translate English to German: The house is wonderful, and so is the garden behind it."

def text(name, decoder=False):
    batch = dict(hf.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt"))
    return {**batch, "labels": batch["input_ids"][:, 5:11].clone()} if decoder else batch

def resnet18():
    ramp = torch.linspace(-2, 2, 224)
    images = (ramp * ramp[:, None]).sin().repeat(2, 3, 1, 1)
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), images

def distilgpt2():
    return hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), text("distilbert/distilgpt2")

def t5_small():
    return hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), text("google-t5/t5-small", decoder=True)
"""
ON_SIM = """
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("load, op", [(resnet18, "max_pool2d_with_indices"), (distilgpt2, "tanh"), (t5_small, "relu")])
def test_parity(amd, load, op, dtype):
    model, batch = load()
    model, batch = model.to(dtype), batch.to(dtype) if torch.is_tensor(batch) else batch
    plant("")
    amd.assert_matches_cpu(model, batch, backward=dtype == torch.float32)
    plant(f"scale=1.01@{op}")
    with pytest.raises(AssertionError, match=f"first wrong op: aten::{op}"):
        amd.assert_matches_cpu(model, batch)
    plant("")

def test_flan_t5(amd):
    name = "google/flan-t5-small"
    load = lambda **options: hf.AutoModelForSeq2SeqLM.from_pretrained(name, **options)
    with pytest.raises(AssertionError, match=r": encoder.block.6.layer.1.DenseReluDense.wo gives NaN or infinity"):
        amd.assert_fp16_safe(load, text(name, decoder=True))
    amd.assert_fp16_safe(load, text(name, decoder=True), half=lambda: load(dtype=torch.float16))
"""
SENSITIVE = """
def small_t5():
    torch.manual_seed(0)
    config = hf.T5Config(vocab_size=200, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4,
                         decoder_start_token_id=0)
    tokens = torch.randint(3, 200, (2, 40))  # some are 16 and 32 apart, where one position bucket ends
    return hf.T5ForConditionalGeneration(config).eval(), {"input_ids": tokens, "labels": tokens[:, :20].clone()}

def test_efficientnet(amd):
    torch.manual_seed(2)
    with torch.autocast("sim", torch.float16):
        amd.assert_matches_cpu(timm.create_model("efficientnet_b0").eval(), torch.randn(2, 3, 32, 32))

def test_t5(amd):
    amd.assert_matches_cpu(*small_t5(), backward=True)

def test_t5_with_a_fault_that_is_smaller_than_the_flip(amd):
    model, batch = small_t5()
    model.lm_head.register_forward_hook(lambda module, inputs, y: y if y.is_cpu else y * 1.002)
    with pytest.raises(AssertionError, match="Rounding does not explain that: the output of lm_head is 0.2% off"):
        amd.assert_matches_cpu(model, batch)
"""
PREDICTED = """
@pytest.mark.parametrize("load", [distilgpt2, t5_small])
def test_training(dml_device, load):
    model, batch = load()
    model, batch = model.train().to(dml_device), {name: value.to(dml_device) for name, value in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters())
    model(**{"labels": batch["input_ids"], **batch}).loss.backward()
    optimizer.step()

@pytest.mark.parametrize("load", [distilgpt2, t5_small])
def test_generate(dml_device, load):
    model, batch = load()
    expected = model.generate(batch["input_ids"], max_new_tokens=4)
    found = model.to(dml_device).generate(batch["input_ids"].to(dml_device), max_new_tokens=4)
    assert found.tolist() == expected.tolist()
"""


@pytest.fixture(autouse=True, scope="module")
def libraries():
    """pytester unloads the modules that a test imports, and torch's can't be imported twice."""
    import timm  # noqa: F401
    from diffusers import FluxTransformer2DModel  # noqa: F401
    from transformers import LlamaForCausalLM, Qwen3MoeConfig  # noqa: F401


def test_they_pass_and_faults_are_named(pytester, run_pytest):
    pytester.makepyfile(IMPORTS + ON_SIM)
    run_pytest("--amd-backend=sim").assert_outcomes(passed=7)


def test_training_and_generation_are_predicted(pytester, run_pytest, read_matrix):
    pytester.makepyfile(IMPORTS + PREDICTED)
    result = run_pytest("--amd-backend=sim-directml")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*aten::lerp.Scalar_out would run on the CPU*from AdamW.step*"] * 2)
    assert "unknown" not in {cell["metrics"]["prediction"] for cell in read_matrix()["cells"]}


def test_sensitive_models_pass_and_a_hidden_fault_does_not(pytester, run_pytest, read_matrix, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "rigs/conforming_gpu"), prepend=os.pathsep)
    pytester.makepyfile(IMPORTS + SENSITIVE)
    run_pytest("--amd-backend=conforming_gpu:sim").assert_outcomes(passed=3)
    notes = {cell["name"].partition("::")[2]: " ".join(cell["notes"]) for cell in read_matrix()["cells"]}
    assert "rounding alone moves it by" in notes["test_efficientnet"]
    assert "of its choices" in notes["test_t5"]


def test_named_models_get_their_line(pytester):
    name = "hf:sentence-transformers/all-MiniLM-L6-v2"
    result = pytester.run(*MODEL, name, "--amd-suite=fp16", "--amd-dtypes=fp32,fp16")
    assert (result.ret, result.outlines[-1]) == (0, f"{name}: runs in float32 and float16; trains")
    assert "random" not in " ".join(loaded("timm:resnet18.a1_in1k").notes + loaded("timm/resnet18.a1_in1k").notes)


def test_a_model_is_made_from_its_configuration_alone(pytester):
    from transformers import Qwen3MoeConfig

    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(vocab_size=200, num_attention_heads=4, architectures=["Qwen3MoeForCausalLM"], **sizes)
    config.save_pretrained(pytester.path / "moe")
    result = pytester.run(*MODEL, "hf:moe", "--layers=1", "--amd-suite=fp16,fallback", "--amd-dtypes=fp32,bf16")
    assert (result.ret, result.outlines[-1]) == (0, "hf:moe: runs in float32 and bfloat16; trains")


def test_remote_code_is_not_run_unasked(pytester):
    pytester.makefile(".json", **{"own/config": '{"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}'})
    pytester.makepyfile(**{"own/code": "open('ran', 'w')"})
    result = pytester.run(*MODEL, "hf:own")
    assert (result.ret, "--trust-remote-code" in result.stderr.str()) == (4, True)
    assert not (pytester.path / "ran").exists()


def test_folders_and_files_need_no_prefix_and_a_loaded_transformer_trains(pytester):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    LlamaForCausalLM(config).save_pretrained("llama")
    Path("llama/step9.safetensors").write_bytes(Path("llama/model.safetensors").read_bytes())
    save_denoiser("FluxTransformer2DModel", "flux/transformer")
    Path("flux/model_index.json").write_text('{"transformer": ["diffusers", "FluxTransformer2DModel"]}')
    names = ("flux", "llama", "llama/step9.safetensors")
    result = pytester.run(*MODEL, *names, "--amd-suite=fallback,fp16")
    lines = [f"hf:{name}: runs in float32, float16 and bfloat16; trains" for name in names]
    assert (result.ret, result.outlines[-3:]) == (0, lines)


def loaded(name):
    return named_workload(NamedModel.parse(name, None, False), lambda: None)


def test_weights_of_another_model_are_refused(tmp_path, monkeypatch):
    import torch
    from safetensors.torch import save_file
    from transformers import GPT2Config

    monkeypatch.chdir(tmp_path)
    GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2).save_pretrained("mixed")
    assert "The weights are random" in loaded("mixed").notes[-1]
    save_file({"lora": torch.ones(2)}, "mixed/adapter.safetensors")
    with pytest.raises(Unavailable, match="don't fit its config"):
        loaded("mixed/adapter.safetensors")


def test_a_bare_name_is_looked_for_in_timm_and_then_on_the_hub():
    assert loaded("test_resnet").notes[0] == "It is timm:test_resnet."
    assert loaded("distilgpt2").optimizer


def test_a_detector_loads_though_it_needs_targets_to_train():
    workload = loaded("ssdlite320_mobilenet_v3_large")
    assert (workload.optimizer, "targets should not be none" in workload.notes[-1]) == (None, True)


JOINT = {"joint_attention_dim": 8, "pooled_projection_dim": 8}
DENOISERS = {
    "DiTTransformer2DModel": {"sample_size": 8},
    "PixArtTransformer2DModel": {"attention_head_dim": 12, "cross_attention_dim": 24, "caption_channels": 8},
    "SD3Transformer2DModel": {"sample_size": 8, "caption_projection_dim": 16, **JOINT},
    "FluxTransformer2DModel": {"num_single_layers": 1, "axes_dims_rope": [2, 2, 4], "guidance_embeds": True, **JOINT},
    "WanTransformer3DModel": {"attention_head_dim": 12, "text_dim": 8, "ffn_dim": 16},
    "CogVideoXTransformer3DModel": {"time_embed_dim": 8, "text_embed_dim": 8, "max_text_seq_length": 8},
}


def save_denoiser(kind, folder):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "in_channels": 4}
    getattr(diffusers, kind)(**sizes | DENOISERS[kind]).save_pretrained(folder)


@pytest.mark.parametrize("kind", DENOISERS)
def test_a_diffusion_transformers_inputs_are_derived(tmp_path, kind):
    save_denoiser(kind, tmp_path)
    workload = loaded(str(tmp_path))
    assert workload.optimizer
    assert len(workload.resized(7, True).batch()[0]) == 7
