"""A fault, as the symptoms that are put down to it."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_amdgpu.results.findings.symptoms import Symptom

Scope = Literal["kernel", "op", "workload", "shared", "known"]


@dataclass(eq=False)
class Fault:
    scope: Scope
    """What `site` names. A `shared` fault is in code that many kernels or workloads go through."""
    site: str
    nature: str
    theme: str
    symptoms: list[Symptom] = field(default_factory=list)
    """Those that show it most directly. They say what it is and what sets it off."""
    knock_ons: list[Symptom] = field(default_factory=list)
    """Of ops and models that only pass through it."""
    kernels: set[str] = field(default_factory=set)
    title: str = ""
    """Of a fault that is known by name."""
    words: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)
    broad_dtypes: set[str] = field(default_factory=set)
    codes: set[str] = field(default_factory=set)

    def add(self, symptom: Symptom) -> None:
        self.symptoms.append(symptom)
        self.words.add(symptom.words)
        self.dtypes.add(symptom.cell.dtype)
        self.codes.update(problem.code for problem in symptom.problems)
        if symptom.is_broad:
            self.broad_dtypes.add(symptom.cell.dtype)

    def absorb(self, other: "Fault", directly: bool = True) -> None:
        for symptom in other.symptoms:
            if directly:
                self.add(symptom)
            else:
                self.knock_ons.append(symptom)
        self.knock_ons += other.knock_ons
        self.kernels |= other.kernels

    @property
    def all_symptoms(self) -> list[Symptom]:
        return self.symptoms + self.knock_ons
