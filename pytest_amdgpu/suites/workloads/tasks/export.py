"""The export suite: TorchScript and ONNX Runtime, which are workarounds for a missing op."""

import inspect
import io
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.workloads.tasks.steps import compared, watched
from pytest_amdgpu.suites.workloads.workload import Workload

_CPU_PROVIDER = "CPUExecutionProvider"


def _example(workload: Workload) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The model, an input to trace it with, and another with its expected output, in case the trace froze a value."""
    model = workload.model().eval()
    traced_with, inputs = (workload.batch(number, size=2)[0] for number in (0, 1))
    with torch.no_grad():
        return model, traced_with, inputs, model(inputs)


def plan_torchscript(context: Context, workload: Workload) -> Iterator[Step]:
    """Yields the step that traces a model on the device, and compares its outputs with the CPU's."""

    def run() -> Outcome:
        device = context.backend.device
        model, traced_with, inputs, expected = _example(workload)
        with torch.no_grad():
            traced = torch.jit.trace(model.to(device), traced_with.to(device), check_trace=False)
            outputs = [traced(inputs.to(device)) for _ in range(3)]  # it optimises after profiling the first calls
        return compared(outputs[-1], expected)

    if hasattr(torch.jit, "trace"):
        yield watched(context, run)
    else:
        yield Step(partial(Outcome, status="not_applicable", detail="This torch no longer has TorchScript."))


def plan_onnx(context: Context, workload: Workload) -> Iterator[Step]:
    """Yields the step that runs a model's ONNX export on the backend's execution provider."""
    provider, reason = _provider(context)
    if not provider:
        yield Step(partial(Outcome, status="not_applicable", detail=reason))
        return
    model, traced_with, inputs, expected = _example(workload)
    exported = io.BytesIO()
    options = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    model = torch.nn.Sequential(model)  # or the exporter makes inputs of forward's optional arguments
    try:
        torch.onnx.export(model, (traced_with,), exported, input_names=["input"], opset_version=17, **options)  # type: ignore[arg-type]
    except Exception as error:
        detail = f"This torch can't export the model, on the CPU: {str(error)[:300]}"
        yield Step(partial(Outcome, status="not_applicable", detail=detail))
        return
    yield Step(partial(_run_onnx, context, provider, exported.getvalue(), inputs, expected))


def _provider(context: Context) -> tuple[str, str]:
    """The backend's execution provider, or else why there is none."""
    wanted = context.backend.onnx_providers
    if not wanted:
        return "", "ONNX Runtime has no execution provider for this backend."
    commands = (f"`{command}`" for command in context.backend.onnx_commands())
    fix = f"Run {' or '.join(commands)}."
    if not find_spec("onnxruntime") or not find_spec("onnx"):
        return "", f"onnx or ONNX Runtime is not installed. {fix}"
    import onnxruntime

    try:
        context.backend.register_onnx_plugins()
    except Exception as error:
        return "", f"ONNX Runtime's plugin for this backend does not load ({error}). {fix}"
    available = {*onnxruntime.get_available_providers(), *(device.ep_name for device in _plugin_devices())}
    provider = next((name for name in wanted if name in available), "")
    return provider, f"This ONNX Runtime lacks {' and '.join(wanted)}. {fix}"


def _plugin_devices() -> list[Any]:
    import onnxruntime

    return list(getattr(onnxruntime, "get_ep_devices", list)())


def _session(context: Context, provider: str, model: bytes, options: Any) -> Any:
    import onnxruntime

    settings = {} if provider == _CPU_PROVIDER else context.backend.onnx_options()
    devices = [device for device in _plugin_devices() if device.ep_name == provider]
    if not (devices and find_spec("onnxruntime_ep_migraphx") and provider.startswith("MIGraphX")):
        return onnxruntime.InferenceSession(model, options, providers=[(provider, settings)])
    options.add_provider_for_devices([devices[context.backend.device.index or 0]], {})
    return onnxruntime.InferenceSession(model, options)


def _run_onnx(context: Context, provider: str, model: bytes, inputs: torch.Tensor, expected: torch.Tensor) -> Outcome:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_mem_pattern = False  # DirectML's provider requires it
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = _session(context, provider, model, options)
        session.disable_fallback()
        try:
            if provider not in session.get_providers():  # it only logs this, and goes on with the CPU
                raise RuntimeError(f"ONNX Runtime could not start {provider}.")
            [actual] = session.run(None, {"input": inputs.numpy()})
        finally:
            events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    outcome = compared(torch.tensor(actual), expected)
    cpu_nodes = nodes_on_the_cpu(events) if provider != _CPU_PROVIDER else {}
    return replace(
        outcome.with_metrics({"provider": provider, "cpu_nodes": cpu_nodes}),
        placement="fallback" if cpu_nodes else "device",
        fallback_ops=[f"onnx::{name}" for name in cpu_nodes],
    )


def nodes_on_the_cpu(events: list[dict[str, Any]]) -> dict[str, int]:
    kernels = [event["args"] for event in events if event.get("name", "").endswith("_kernel_time")]
    return dict(Counter(kernel["op_name"] for kernel in kernels if kernel.get("provider") == _CPU_PROVIDER))
