"""Real pretrained models, which are downloaded, checked as their maintainers would."""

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


def test_they_pass_and_faults_are_named(pytester, run_pytest):
    pytester.makepyfile(IMPORTS + ON_SIM)
    run_pytest("--amd-backend=sim").assert_outcomes(passed=7)


def test_training_and_generation_are_predicted(pytester, run_pytest, read_matrix):
    pytester.makepyfile(IMPORTS + PREDICTED)
    result = run_pytest("--amd-backend=sim-directml")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*aten::lerp.Scalar_out would run on the CPU*from AdamW.step*"] * 2)
    assert "unknown" not in {cell["metrics"]["prediction"] for cell in read_matrix()["cells"]}
