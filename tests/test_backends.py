import sys
import types
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import torch

from pytest_amdgpu.backends import kfd, registry
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.backends.selection import choose_device
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.document import Environment
from pytest_amdgpu.results.merge import environment_differences

NVIDIA = DeviceInfo(0, "GeForce", vendor="NVIDIA")
INTEGRATED = DeviceInfo(1, "Radeon Graphics", vendor="AMD", integrated=True)
DISCRETE = DeviceInfo(2, "Radeon RX", vendor="AMD")
RYZEN = DeviceInfo(3, "cpu-AMD Ryzen", vendor="AMD", software=True)

FOOTER = (
    "\nCompile with `TORCH_USE_HIP_DSA` to enable device-side assertions."
    "\nDevice-side assertion tracking was not enabled by user."
)


def test_the_default_device_is_amds_discrete_one():
    assert choose_device([NVIDIA, INTEGRATED, DISCRETE, RYZEN], None, True) is DISCRETE
    assert choose_device([RYZEN, NVIDIA, INTEGRATED], None, False) is INTEGRATED
    assert choose_device([RYZEN, NVIDIA], None, False) is NVIDIA


@pytest.mark.parametrize(("devices", "index"), [([NVIDIA], None), ([RYZEN], None), ([NVIDIA, DISCRETE], 0)])
def test_other_devices_are_refused(devices, index):
    with pytest.raises(SetupError, match=r"looked for an AMD GPU.*--amd-any-vendor"):
        choose_device(devices, index, True)


@pytest.fixture
def gpu_build(monkeypatch):
    """No rig has a ROCm or CUDA device, so torch's answers are replaced."""

    def pretend(hip, cuda, **properties):
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        card = types.SimpleNamespace(total_memory=1, major=9, minor=0, **properties)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)

    return pretend


def test_an_nvidia_card_is_never_taken_for_rocm(gpu_build):
    gpu_build(None, "13.0", name="NVIDIA H100", gcnArchName="NVIDIA H100")
    with pytest.raises(SetupError, match="CUDA build"):
        registry.create("rocm").describe()
    [card] = registry.create("cuda").describe()
    assert (card.evidence, card.arch) == ("other-hardware", "sm_90")


def test_a_rocm_card_is_described(gpu_build):
    gpu_build("6.2.41134-65d174c3e", None, name="AMD Instinct MI210", gcnArchName="gfx90a:sramecc+:xnack-")
    [card] = registry.create("rocm").describe()
    assert (card.evidence, card.arch) == ("amd-hardware", "gfx90a")
    with pytest.raises(SetupError, match="Use --amd-backend=rocm"):
        registry.create("cuda").describe()


def test_a_rocm_card_has_its_driver_real_target_and_settings(gpu_build, monkeypatch, tmp_path):
    gpu_build("7.2.5", None, name="AMD Radeon RX 6600", gcnArchName="gfx1030", pci_bus_id=3)
    node = "simd_count 56\ngfx_target_version {}\nlocation_id {}"
    files = {"module/amdgpu/version": "6.16.6"}
    files |= {f"class/kfd/kfd/topology/nodes/{n}/properties": node.format(100300 + n, n + 1 << 8) for n in (2, 6)}
    for name, text in files.items():
        (tmp_path / "sys" / name).parent.mkdir(parents=True)
        (tmp_path / "sys" / name).write_text(text)
    monkeypatch.setattr(kfd, "ROOT", tmp_path)
    monkeypatch.setattr(
        torch.__config__, "show", lambda: "PyTorch built with:\n  - HIP Runtime 7.2.9\n  - MIOpen 3.5.1"
    )
    for name, value in {"MIOPEN_FIND_MODE": "2", "PYTORCH_TUNABLEOP_FILENAME": "me.csv", "MIOPEN_TOKEN": "x"}.items():
        monkeypatch.setenv(name, value)
    [card] = registry.create("rocm").describe()
    assert (card.driver, card.real_arch, card.arch) == ("6.16.6", "gfx1032", "gfx1030")
    assert card.versions.items() >= {"hip": "7.2.5", "hip runtime": "7.2.9", "miopen": "3.5.1"}.items()
    assert {name: value for name, value in card.settings.items() if name.isupper()} == {
        "MIOPEN_FIND_MODE": "2",
        "PYTORCH_TUNABLEOP_FILENAME": "set",
    }
    assert card.settings["cudnn.benchmark"] == "False"
    first, second = (Environment(backend="rocm", device_name="", torch="", settings=s) for s in (card.settings, {}))
    assert "MIOPEN_FIND_MODE ('2' and None)" in environment_differences(first, second)
    monkeypatch.setenv("NULL_KFD_ROOT", "machine")
    assert registry.create("rocm").describe()[0].evidence == "software"


def test_migraphx_is_installed_and_registered_as_rocm_10_needs(gpu_build, monkeypatch):
    import onnxruntime

    gpu_build("7.15.1", None)
    monkeypatch.setattr(torch.version, "rocm", "10.1.0", raising=False)
    backend, registered = registry.create("rocm"), []
    [command] = backend.onnx_commands()
    assert command.endswith("/migraphx/whl-next/ onnx onnxruntime onnxruntime-ep-migraphx migraphx")
    for name in ("migraphx", "onnxruntime_ep_migraphx"):
        monkeypatch.setitem(sys.modules, name, plugin := module_from_spec(ModuleSpec(name, None)))
    vars(plugin).update(get_ep_names=lambda: ["MIGraphXExecutionProvider"], get_library_paths=lambda: ["ep.so"])
    monkeypatch.setattr(onnxruntime, "register_execution_provider_library", lambda *pair: registered.append(pair))
    backend.register_onnx_plugins()
    assert registered == [("MIGraphXExecutionProvider", "ep.so")]


@pytest.mark.parametrize(
    ("backend", "error", "kind"),
    [
        ("directml", RuntimeError("Divisor override isn't supported for DirectML."), "unsupported"),
        ("directml", RuntimeError("input must be 4-dimensional"), "unsupported"),
        ("directml", RuntimeError("The parameter is incorrect."), "error"),
        ("directml", RuntimeError("Unknown error -2005270523"), "device_lost"),
        ("directml", RuntimeError("There is not enough GPU video memory available!"), "out_of_memory"),
        ("rocm", RuntimeError("\"addmm_cuda\" not implemented for 'Long'"), "unsupported"),
        ("rocm", RuntimeError("HIP error: invalid device function"), "error"),
        ("rocm", RuntimeError("HIP error: unspecified launch failure"), "device_lost"),
        ("rocm", RuntimeError("HIP out of memory. Tried to allocate 2 GiB"), "out_of_memory"),
        ("rocm", RuntimeError(f"HIP error: out of memory{FOOTER}"), "out_of_memory"),
        ("rocm", RuntimeError(f"HIP error: operation not supported{FOOTER}"), "unsupported"),
        ("rocm", RuntimeError(f"HIP error: invalid argument{FOOTER}"), "error"),
        ("rocm", RuntimeError(f"HIP error: device-side assert triggered{FOOTER}"), "device_lost"),
        ("rocm", RuntimeError("CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling `hipblasGemmEx`"), "unsupported"),
        ("rocm", RuntimeError("hipsolver error: HIPSOLVER_STATUS_NOT_SUPPORTED"), "unsupported"),
        ("rocm", RuntimeError("cuFFT error: HIPFFT_NOT_IMPLEMENTED"), "unsupported"),
        ("rocm", RuntimeError("miopenStatusNotImplemented"), "unsupported"),
        ("rocm", RuntimeError("miopenStatusInternalError"), "error"),
        ("rocm", RuntimeError("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate`"), "out_of_memory"),
        ("rocm", RuntimeError("cuFFT error: HIPFFT_ALLOC_FAILED"), "out_of_memory"),
        ("rocm", RuntimeError("miopenStatusAllocFailed"), "out_of_memory"),
        ("rocm", RuntimeError("backend='inductor' raised:\nRuntimeError: unsupported target"), "error"),
        ("rocm", RuntimeError("NCCL error in: NCCLUtils.cpp:77\nHIP failure 'operation not supported'"), "error"),
        ("vulkan", RuntimeError("INTERNAL ASSERT FAILED, unsupported case"), "error"),
    ],
)
def test_errors_are_classified(backend, error, kind):
    assert registry.create(backend).classify(error) == kind


@pytest.mark.parametrize(("arch", "kind"), [("gfx1030", "unsupported"), ("gfx1102", "error")])
def test_a_missing_hipblaslt_kernel_is_a_gap_only_on_gpus_that_the_library_leaves_out(monkeypatch, arch, kind):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(gcnArchName=arch))
    backend = registry.create("rocm")
    backend.device = backend.open(0)
    text = "CUDA error: HIPBLAS_STATUS_INVALID_VALUE when calling `hipblasLtMatmulAlgoGetHeuristic( ltHandle"
    assert backend.classify(RuntimeError(text)) == kind


@pytest.mark.parametrize(
    ("backend", "message", "op"),
    [
        (
            "directml",
            "The operator 'aten::lerp.Scalar_out' is not currently supported on the DML backend and will fall back to "
            "run on the CPU.",
            "aten::lerp.Scalar_out",
        ),
        ("opencl", "The operator 'aten::sin.out' is not currently supported on the ocl backend.", "aten::sin.out"),
        (
            "vulkan",
            "torchvulkan [NOT IMPLEMENTED]: Silent fallback detected for operation: aten::_int_mm. ",
            "aten::_int_mm",
        ),
        ("vulkan", "torchvulkan [WARNING]: bfloat16 is missing. Falling back to CPU.", ""),
        (
            "rocm",
            "Attempting to use hipBLASLt on an unsupported architecture! Overriding blas backend to hipblas",
            None,
        ),
    ],
)
def test_fallback_warnings_are_recognised(backend, message, op):
    assert registry.create(backend).fallback_in(message) == op
