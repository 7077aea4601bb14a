"""Writes a failing layer as a program that needs only torch and the backend."""

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.numerics.policies import LAYER_ELEMENT_MARGIN
from pytest_amdgpu.numerics.scripts import assert_close, on_device
from pytest_amdgpu.suites.kernels import calls
from pytest_amdgpu.suites.kernels.judging import DIRT, Flaw, result_forms, tolerance_of
from pytest_amdgpu.suites.kernels.shapes import Operand
from pytest_amdgpu.suites.kernels.sizing import Work

_FINISHING = """\
faulthandler.dump_traceback_later(120, exit=True)  # in case it hangs
for _ in range(2):
    [result.cpu() for result in evaluate(function, on_device, upstream_on_device)]"""
_TIMING = """\
for call in ("first", "second"):  # the first may search for a kernel
    start = time.perf_counter()
    [result[(slice(-1, None),) * result.dim()].cpu() for result in evaluate(function, on_device, upstream_on_device)]
    seconds = time.perf_counter() - start
    print(f"The {{call}} call took {{seconds:.3g}} s.")
assert seconds < {limit:.3g}, "Far too slow: on the device that was measured, it should take under {limit:.3g} s.\""""
_COMPARING = """\
wide = [x.float() if x.is_floating_point() else x for x in operands]
expected = evaluate(function, wide, {upstream})[{result}]
for value in (math.nan, {dirt}) * 3:
    dirty({forms}, dtype, device, value)
    found = evaluate(function, on_device, upstream_on_device)[{result}].cpu()
    assert found.dtype == dtype, f"The {name} is {{found.dtype}}."
    assert_close("{name}", found, expected, {limit:.3g}, {element_limit:.3g})"""


def for_flaw(backend: Backend, work: Work, flaw: Flaw) -> str:
    """Writes a script that fails while the layer's result is wrong."""
    forms, limit = result_forms(work), tolerance_of(work)
    check = _COMPARING.format(
        upstream="upstream.float()" if work.backward else None,
        result=flaw.result,
        dirt=DIRT[1],
        forms=list(forms.values()),
        name=list(forms)[flaw.result],
        limit=limit,
        element_limit=LAYER_ELEMENT_MARGIN * limit,
    )
    if flaw.element:
        at = list(flaw.element)
        check += f"\n    error = abs(found{at} - expected{at})"
        check += f'\n    assert error <= {flaw.allowed:.3g}, f"Element {at} is off by {{error:.3g}}."'
    return _program(backend, work, check)


def for_slowness(backend: Backend, work: Work, limit: float) -> str:
    """Writes a script that fails while the layer takes longer than `limit`."""
    return _program(backend, work, _TIMING.format(limit=limit))


def for_incident(backend: Backend, work: Work) -> str:
    """Writes a script that only runs the layer, to repeat an exception, a crash or a hang."""
    return _program(backend, work, _FINISHING)


def _making(seed: int, operand: Operand) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in calls.recipe_of(operand).items())
    return f"make_tensor({seed}, dtype, {arguments})"


def _program(backend: Backend, work: Work, check: str) -> str:
    shape, function = work.shape, calls.FUNCTIONS[work.shape.op]
    options = "".join(f", {name}={value!r}" for name, value in shape.options().items())
    main = [
        f"dtype = torch.{work.dtype}",
        f"function = functools.partial({function.__name__}{options})" if options else f"function = {function.__name__}",
        "operands = [",
        *(f"    {_making(seed, operand)},  # {operand.name}" for seed, operand in enumerate(shape.operands())),
        "]",
        "on_device = [x.to(device, copy=True) for x in operands]",
        *([f"upstream = {_making(calls.UPSTREAM_SEED, shape.upstream())}"] if work.backward else []),
        f"upstream_on_device = {'upstream.to(device)' if work.backward else None}",
        check,
    ]
    about = f"{shape} in {work.dtype}{', backward' if work.backward else ''}"
    return on_device(about, backend, [function], main, [calls.make_tensor, calls.dirty, calls.evaluate, assert_close])
