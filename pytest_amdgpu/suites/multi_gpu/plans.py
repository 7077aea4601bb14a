"""The steps of the multi_gpu suite, as a worker runs them."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import torch

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.numerics.limits import DDP_LIMIT
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.multi_gpu import collectives, script, transfers
from pytest_amdgpu.suites.multi_gpu.cards import Cards, label, library_for, loopback


def _alone(cards: Cards, taken: list[DeviceInfo]) -> Outcome:
    return Outcome(status="not_applicable", detail="It needs two cards, and there is one.", notes=cards.left_out(taken))


def _verdict(wrong: str, cause: Cause, where: str) -> Outcome:
    return failure(cause, f"{where}, {wrong}.") if wrong else Outcome(status="pass")


def plan_compute(context: Context, chosen: int, dtype: str) -> Iterator[Step]:
    cards = Cards(context.backend, chosen)
    if len(cards.visible) < 2:
        yield Step(partial(_alone, cards, cards.visible))
        return
    for card in cards.visible:
        arguments = (getattr(torch, dtype),)
        step = _Transfer(context, cards, transfers.compute, [card], arguments)
        yield step.planned(f"on {label(card)}", Cause.WRONG_VALUES, cards.visible)


def plan_copies(context: Context, chosen: int, dtype: str) -> Iterator[Step]:
    cards = Cards(context.backend, chosen)
    if len(cards.team) < 2:
        yield Step(partial(_alone, cards, cards.team))
    for seed, (source, target) in enumerate(permutations(cards.team, 2)):
        step = _Transfer(context, cards, transfers.copy, [source, target], (getattr(torch, dtype), seed))
        yield step.planned(f"from {label(source)} to {label(target)}", Cause.WRONG_COPY, cards.team)


@dataclass(frozen=True)
class _Transfer:
    context: Context
    cards: Cards
    check: Callable[..., str]
    between: list[DeviceInfo]
    arguments: tuple[object, ...]

    def planned(self, where: str, cause: Cause, among: list[DeviceInfo]) -> Step:
        def write_script() -> str:
            named = [self.cards.on(card) for card in self.between]
            return script.for_one_process(f"{self.check.__name__}, {where}.", self.check, named, *self.arguments)

        def run() -> Outcome:
            try:
                with without_tf32():
                    wrong = self.check(*map(self.cards.open, self.between), *self.arguments)
                outcome = _verdict(wrong, cause, f"{where[0].upper()}{where[1:]}")
            except Exception as error:
                outcome = raised(self.context.backend, error)
            outcome.script = write_script() if outcome.status in ("mismatch", "error") else ""
            outcome.notes, outcome.metrics = self.cards.left_out(among), {"cards": [card.index for card in among]}
            return outcome

        # A kind of its own, since the supervisor skips the rest of a kind that has killed a worker.
        kind = " to ".join(str(card.index) for card in self.between)
        return Step(run, "cards", kind, lambda: where, script=write_script)


def plan_survey(context: Context, chosen: int, check: str, dtype: str, seconds: float) -> Iterator[Step]:
    """Gives the cell's verdict if no ranks can be started. If they can, gives facts: the cards, library and script."""

    def survey() -> Outcome:
        cards = Cards(context.backend, chosen)
        if len(cards.team) < 2:
            return _alone(cards, cards.team)
        library = library_for(context.backend, check)
        return Outcome(
            status=None,
            metrics={"cards": [card.index for card in cards.team], "library": library},
            notes=cards.left_out(cards.team),
            script=script.for_ranks(check, dtype, [cards.on(card) for card in cards.team], library, seconds),
        )

    yield Step(survey)


def plan_joining(context: Context, library: str, file: str, rank: int, world: int) -> Iterator[Step]:
    def join() -> Outcome:
        collectives.join(library, file, rank, world, context.backend.device, loopback())
        return Outcome(status="pass")

    yield Step(join, prepare=lambda: f"joining the group as rank {rank}")


def plan_on_rank(context: Context, check: str, dtype: str) -> Iterator[Step]:
    device, rank = context.backend.device, torch.distributed.get_rank()

    def run() -> Outcome:
        if check != "ddp":
            wrong = collectives.check_collective(check, device, getattr(torch, dtype))
            return _verdict(wrong, Cause.WRONG_COLLECTIVE, f"On rank {rank}")
        with without_tf32():
            return _verdict(collectives.check_ddp(device, DDP_LIMIT), Cause.WRONG_DISTRIBUTED_STEP, f"On rank {rank}")

    def prepare() -> str:
        if check == "ddp":  # DDP imports it, which takes long enough to look like a hang
            importlib.import_module("torch._dynamo")
        return f"{check} on rank {rank}"

    yield Step(run, prepare=prepare)
