"""Programs that repeat a check of several GPUs."""

import textwrap
from collections.abc import Callable, Sequence

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.numerics import compare, policies, scripts
from pytest_amdgpu.suites.multi_gpu import collectives, transfers

_EXACT_CHECKS = (compare, transfers.whole_numbers, transfers.inequality)
_RANKS = """
def run_rank(rank, folder):
    faulthandler.dump_traceback_later({seconds:g}, exit=True)  # a rank that hangs ends, and takes the others with it
    devices = [{devices}]
    device = devices[rank]
    join({library!r}, os.path.join(folder, "store"), rank, len(devices), device, {loopback!r})
{settings}    wrong = {call}
    assert not wrong, f"On rank {{rank}}, {{wrong}}"
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder,), {world})
    {all_well}
"""


def for_one_process(about: str, check: Callable[..., str], gpus: Sequence[Backend], *arguments: object) -> str:
    """Writes a script that repeats a check in which one process uses several GPUs."""
    given = ", ".join([*(gpu.source()[1] for gpu in gpus), *map(str, arguments)])
    main = [f"wrong = {check.__name__}({given})", "assert not wrong, wrong", scripts.ALL_WELL]
    return scripts.standalone(about, gpus[0].source()[0], [*_EXACT_CHECKS, check, "\n".join(main)])


def for_ranks(check: str, dtype: str, gpus: Sequence[Backend], library: str, loopback: str, seconds: float) -> str:
    """Writes a script that starts a process for each GPU, and repeats a check among them."""
    parts: list[object]
    settings = ""
    if check == "ddp":
        parts = [compare, f"ELEMENT_MARGIN = {policies.ELEMENT_MARGIN}", policies.whole_model, collectives.check_ddp]
        call = f"check_ddp(device, {policies.DDP_TOLERANCE})"
        settings = textwrap.indent(f"{scripts.WITHOUT_SHORTCUTS[0]}\n", "    ")
    else:
        parts = [*_EXACT_CHECKS, getattr(collectives, check), collectives.check_collective]
        call = f"check_collective({check!r}, device, torch.{dtype})"
    main = _RANKS.format(
        seconds=seconds,
        devices=", ".join(gpu.source()[1] for gpu in gpus),
        library=library,
        loopback=loopback,
        settings=settings,
        call=call,
        world=len(gpus),
        all_well=scripts.ALL_WELL,
    )
    about = f"{check} over {library}, with a process for each of {len(gpus)} cards."
    return scripts.standalone(about, gpus[0].source()[0], [*parts, collectives.join, main])
