"""The ledger of a prediction for ROCm. Besides ops, it judges packages, memory and the exception that ends the code."""

import re
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.backends.rocm_targets import RocmTarget, System, parse_targets, target_for
from pytest_amdgpu.base.advice import table
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.base.torch_private import DISTRIBUTED_CORE
from pytest_amdgpu.checks.callers import UNKNOWN_PLACE, is_installed, place_of, user_place
from pytest_amdgpu.prediction.ledger import Finding, Ledger, open_ledgers
from pytest_amdgpu.prediction.rocm import packages, requirements
from pytest_amdgpu.prediction.rocm.identity_errors import Topic, capability_led_to, identity_behind
from pytest_amdgpu.report.predictions import Reason
from pytest_amdgpu.results.metrics import TargetPrediction
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.results.secrets import masked

__tracebackhide__ = True

_NEARLY_FULL = 0.9
_HOST_IS_FULL = re.compile(r"can't allocate memory: you tried to allocate (\d+) bytes")
_NVIDIA_PART = re.compile(
    r"\b(?P<tool>nvidia-smi|nvcc)\b|\blib(cuda|cudart|cublas|cudnn|nvrtc|nvidia-ml|torch_cuda|c10_cuda)\.so|nvcuda\.dll"
)
_BY_ARCHITECTURE = "Where torch.version.hip is set, decide by torch.cuda.get_device_properties().gcnArchName."
_LESS_MEMORY = "Use a smaller batch, half precision or gradient checkpointing, or a card with more memory."
_LONGEST_ERROR = 160


def _size(count: int) -> str:
    if count < 2**20:
        return "under 1 MiB"
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


@dataclass(eq=False)
class RocmLedger(Ledger):
    """Collects what one test or program would meet on a ROCm target, and reaches its verdict."""

    target: RocmTarget = field(default_factory=lambda: parse_targets("")[0])
    is_real: bool = False
    """The card is at hand, so whatever is noted is only advice."""
    peak_bytes: int = 0
    triton: str = ""
    """The version that compiled the code's kernels, if it has any."""
    has_unknown_values: bool = False
    """A kernel was left out, so what follows computes with whatever its outputs held."""
    _reads: dict[Topic, str] = field(default_factory=dict)
    """Where the code first read each part of the card's identity."""
    _largest_scores: Counter[Finding] = field(default_factory=Counter)
    _explained: dict[tuple[int, str], Finding | None] = field(default_factory=dict)
    _refusals: set[Finding] = field(default_factory=set)
    """Those of ops and kernels, to which a misread capability can lead."""
    _has_read_project: bool = False

    def meet(self, finding: Finding, error: Exception) -> None:
        self._refusals.add(finding)
        super().meet(finding, error)

    def read_project(self, start: Path) -> None:
        self._has_read_project = True
        if not (project := requirements.project_of(start)):
            return
        remarks = list(requirements.judge_project(project, self.target))
        if not self.is_real:
            from pytest_amdgpu.prediction.rocm.extensions import judge_setup_script

            remarks += judge_setup_script(project, self.target)
        for remark in remarks:
            finding = Finding(remark.effect, remark.subject, remark.subject, remark.cause, remark.fix)
            self.note(finding, remark.place)
            if finding.effect == "raises" and not self.is_real:
                self.passed_over.add(finding)
                if self.first_error is None:
                    self.first_error = RuntimeError(f"{finding.text}.")
                    self._explained[_key(self.first_error)] = finding

    def count_memory(self, live_bytes: int) -> None:
        """Raises as the card would, and never carries on: the host's memory may be no larger."""
        if live_bytes <= self.target.memory_bytes:
            self.peak_bytes = max(self.peak_bytes, live_bytes)
        elif not self.never_raises:
            error = torch.OutOfMemoryError(f"HIP out of memory. {(finding := self._too_large(live_bytes)).text}.")
            self.note(finding)
            self.raised[str(error)] = finding
            raise error

    def _too_large(self, needed: int) -> Finding:
        cause = f"would need {_size(needed)} or more, and the card has {_size(self.target.memory_bytes)}"
        return Finding("raises", "memory", "The program's tensors", cause, _LESS_MEMORY)

    def note_math_attention(self, finding: Finding, scores_bytes: int) -> None:
        self.note(finding)
        self._largest_scores[finding] = max(self._largest_scores[finding], scores_bytes)

    # The exception that ends the code

    def explain(self, error: BaseException) -> Finding | None:
        if _key(error) not in self._explained:
            links = _causes(error)
            is_known = any(link is self.first_error for link in links) or super().stopped_by_blocker(error)
            # An exception that wraps an explained one has the same cause.
            if earlier := next(filter(None, (self._explained.get(_key(link)) for link in links)), None):
                return earlier
            found = None if is_known else self._cause_of(links)
            self._explained[_key(error)] = found
            if found:
                frames = [frame for link in links for frame in traceback.extract_tb(link.__traceback__)]
                self.note(found, place_of(traceback.StackSummary.from_list(frames))[0] or UNKNOWN_PLACE)
                if found.effect == "raises":
                    self.passed_over.add(found)
                else:
                    self.stopped_by_limit = True
        return self._explained[_key(error)]

    def stopped_by_blocker(self, error: BaseException | None) -> bool:
        found = error and not self.is_real and self.explain(error)
        return found.effect == "raises" if found else super().stopped_by_blocker(error)

    def _cause_of(self, links: list[BaseException]) -> Finding | None:
        for link in links:
            finders = (self._missing_part, self._package, self._identity, self._limit_of_ours)
            if found := next(filter(None, (find(link) for find in finders[: 3 if self.is_real else None])), None):
                return found
        if not self.is_real and self.has_unknown_values:
            cause = f"may only follow from the values that could not be computed here: {_in_short(links[0])}"
            return Finding("unknown", "values", "Its error", cause)
        return None

    def _missing_part(self, error: BaseException) -> Finding | None:
        is_of_distributed = getattr(error, "obj", None) is torch.distributed or (
            isinstance(error, ImportError) and error.name in ("torch.distributed", DISTRIBUTED_CORE)
        )
        if is_of_distributed and not self.target.build.has_distributed:
            cause = f"is missing from {self.target.build_name} for {self.target.system}: {_in_short(error)}"
            fix = table()["distributed-missing"].fix
            return Finding("raises", "torch.distributed", "torch.distributed", cause, fix)
        is_missing = isinstance(error, OSError | ImportError) or getattr(error, "returncode", None) in (1, 127)
        if not is_missing or not (part := _NVIDIA_PART.search(str(error))) or self._package(error):
            return None
        frames = [x for x in traceback.extract_tb(error.__traceback__) if "ctypes" not in Path(x.filename).parts]
        if not part["tool"] and frames and is_installed(frames[-1].filename):  # its build for ROCm may not need it
            cause = f"was built for CUDA, and needs {part[0]}"
            return Finding("unknown", part[0], "A package that is installed here", cause, "Look for its ROCm build.")
        fix = "Ask torch.cuda instead, as with mem_get_info and get_device_name. AMD's tools are amd-smi and hipcc."
        return Finding("raises", part[0], part[0], "is NVIDIA's, and a machine with an AMD card lacks it", fix)

    def _package(self, error: BaseException) -> Finding | None:
        is_missing = isinstance(error, ModuleNotFoundError)
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
        module = getattr(error, "name", "") if is_missing else frames and frames[0].f_globals.get("__name__")
        package = packages.by_module().get(str(module).partition(".")[0])
        if not package or (package.support(self.target) == "works" and not is_missing):
            return None
        standing = package.standing(self.target)
        if is_missing and package.support(self.target) != "works" and (found := self._identity(error, True)):
            return found
        if package.support(self.target) == "none" and not (is_missing and package.imports):
            return Finding("raises", package.name, package.name, standing, package.fix)
        here = "is not installed here" if is_missing else f"fails here with {_in_short(error)}"
        works = package.support(self.target) == "works"
        fix = f"Install {package.name} here, and the prediction can go on." if works else package.fix
        return Finding("unknown", package.name, package.name, f"{standing}. It {here}", fix)

    def _identity(self, error: BaseException, by_condition: bool = False) -> Finding | None:
        if not (topic := capability_led_to(error) if by_condition else identity_behind(error)):
            return None
        what, fix = self._what_is_read(topic)
        cause = f"raises {_in_short(error)}. That follows from the card's identity: {what}"
        return Finding("raises", topic, "The code", cause, fix)

    def _what_is_read(self, topic: Topic) -> tuple[str, str]:
        target = self.target
        if topic == "version":
            what = "on ROCm torch.version.cuda is None, torch.version.hip is set, and cuDNN's version is MIOpen's"
            return what, "Check torch.version.hip first, or ask for the feature, as with torch.cuda.is_bf16_supported."
        if topic == "memory":
            return (
                f"it has {target.card.gib} GiB of memory",
                "Choose a card with more, or lower what the code asks for.",
            )
        if topic == "name":
            return "the name of an AMD card is not one of NVIDIA's", _BY_ARCHITECTURE
        return f"its capability, {target.capability}, stands for {target.arch} and is no SM version", _BY_ARCHITECTURE

    def _limit_of_ours(self, error: BaseException) -> Finding | None:
        if wanted := _HOST_IS_FULL.search(str(error)):
            is_on_device = any(x.filename.endswith("kernels.py") for x in traceback.extract_tb(error.__traceback__))
            if is_on_device and int(wanted[1]) > self.target.memory_bytes:
                return self._too_large(int(wanted[1]))
            cause = "is too small to hold the program's tensors"
            return Finding("unknown", "memory", "This machine's memory", cause, "Predict on a larger machine.")
        if isinstance(error, ToolLimit):
            return Finding("unknown", "limit", "A limit of this tool:", error.cause.rstrip("."), error.fix)
        if isinstance(error, NotImplementedError) and (what := getattr(error, "what", "")):  # the mapping refused it
            return Finding("unknown", what, what.rstrip(","), "can't be imitated on a CPU, though ROCm may have it")
        return None

    # The verdict

    def note_identity_read(self, topic: Topic) -> None:
        if topic not in self._reads:
            self._reads[topic] = user_place()

    def remarks(self, stopped: bool) -> list[Finding]:
        found: dict[Finding, str] = {}
        blockers = self.blockers(stopped)
        for topic, place in self._reads.items():
            what, fix = self._what_is_read(topic)
            if topic == "capability" and not self._refusals.isdisjoint(blockers):
                cause = f"may be why it took that path: {what}, so every AMD card passes a test such as >= (8, 9)"
            elif self._has_read_project and not (self.peak_bytes or stopped or self.stopped_by_limit):
                cause = f"may be why it kept to the CPU: {what}"
            else:
                continue
            found[Finding("warning", topic, f"Reading the {topic}", cause, fix)] = place
        if self.peak_bytes > _NEARLY_FULL * self.target.memory_bytes:
            cause = "nearly fill the card, whose runtime and libraries need memory too"
            found[Finding("warning", "memory", "The program's tensors", cause, _LESS_MEMORY)] = "its peak"
        for module, package in packages.by_module().items() if self._has_read_project else ():
            if sys.modules.get(module) and package.support(self.target) != "works" and module != "triton":
                standing = package.standing(self.target)
                found[Finding("warning", package.name, package.name, standing, package.fix)] = "an import"
        self.lines.update(found)
        return list(found)

    def _reason(self, found: Finding) -> Reason:
        reason = super()._reason(found)
        if not (scores := self._largest_scores.get(found)):
            return reason if found in self._refusals else replace(reason, calls=0)
        cause = f"{found.cause}. Its scores take {_size(scores)} a call, and grow with the square of the length"
        return replace(reason, cause=cause, subjects={found.subject: f"{found.subject} {cause}"})

    def advice(self, error: BaseException | None) -> list[str]:
        if error:
            self.explain(error)
        return [self.describe(found) for found in (*self.counts, *self.remarks(stopped=False))]

    def outcome(self, stopped: bool, finished: bool) -> Outcome:
        outcome, target = super().outcome(stopped, finished), self.target
        prediction = TargetPrediction(
            target=target.id,
            card=target.card.name,
            arch=target.arch,
            system=target.system,
            build=target.build_name,
            triton=self.triton,
            prediction=outcome.metrics["prediction"],
            reasons=outcome.metrics["reasons"],
            peak_bytes=self.peak_bytes,
            memory_bytes=target.memory_bytes,
        )
        return outcome.with_metrics({"targets": [prediction]})

    def take_over(self, other: Ledger) -> None:
        super().take_over(other)
        if isinstance(other, RocmLedger):
            self.peak_bytes = max(self.peak_bytes, other.peak_bytes)
            self._largest_scores |= other._largest_scores
            self.triton = self.triton or other.triton
            self.has_unknown_values |= other.has_unknown_values
            self._reads = other._reads | self._reads


def open_ledger() -> RocmLedger:
    """The one that takes the entries now. During work of our own, it is one that nobody reads."""
    return open_ledgers[-1] if open_ledgers and isinstance(open_ledgers[-1], RocmLedger) else _UNREAD


_UNREAD = RocmLedger(never_raises=True)


def ledger_for(backend: Backend, info: DeviceInfo | None = None) -> Ledger:
    """The kind of ledger that a backend needs. With `info`, a real ROCm card gets one for advice."""
    if backend.target:
        return RocmLedger(target=backend.target)
    if info and info.evidence != "predicted" and torch.version.hip:
        system: System = "Windows" if sys.platform == "win32" else "Linux"
        target = target_for(info.real_arch or info.arch, system)
        return RocmLedger(target=target, is_real=True) if target else Ledger()
    return Ledger()


def _key(error: BaseException) -> tuple[int, str]:
    """Holding the exception itself would keep the program's frames, and its unclosed files, alive."""
    return id(error), str(error)


def _causes(error: BaseException | None) -> list[BaseException]:
    """An exception and those behind it. Code often catches an ImportError only to raise its own."""
    links: list[BaseException] = []
    while error and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def _in_short(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")[:_LONGEST_ERROR]
    return masked(f"{type(error).__name__}: {text}" if text else type(error).__name__)
