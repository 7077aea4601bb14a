"""Where a cell's calls come from: the op's own generator, the calls of real models, and OpInfo's samples."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial

from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.calls.corpus import MODEL_DTYPE, corpus, in_dtype
from pytest_amdgpu.suites.search import along_axes, layers
from pytest_amdgpu.suites.search.around import around
from pytest_amdgpu.suites.search.building import Builder, Generator, Target
from pytest_amdgpu.suites.search.choices import Case, Draw, draw_case

GENERATORS = layers.GENERATORS | along_axes.GENERATORS
_SHARE_AROUND_MODELS = 0.2


class Source:
    """Makes the calls of one op, for one cell. An op without a generator of its own needs `samples`."""

    def __init__(self, name: str, target: Target, samples: Sequence[Call] = ()) -> None:
        self._target, self._samples = target, samples
        self._own = GENERATORS.get(name)
        self._is_elementwise = catalogue()[name].category == "elementwise"
        examples = [Case.of(self.generator(None), Draw({})).built] if self._own else samples
        kinds = dict.fromkeys(map(_kind, examples)) if "float" in target.dtype else {}
        self._of_models = [call for kind in kinds for call in _corpus_by_kind().get(kind, ())]
        self.ops = {call.name for call in (*samples, *self._of_models)}
        """The ops of the known calls."""

    def generator(self, known: Call | None) -> Callable[[Draw], Call]:
        """That of the variations of a known call, or else the op's own."""
        build: Generator | None = self._own
        if known:
            build = partial(around, known, self._is_elementwise, self._own is not None)
        assert build
        return lambda draw: build(Builder(draw, self._target))

    def draw(self, chance: random.Random, most: int) -> tuple[Case[Call], Call | None]:
        """A new case, and the known call that it varies, if any."""
        known = None
        if self._of_models and chance.random() < _SHARE_AROUND_MODELS:
            # The corpus starts with what most models do.
            known = in_dtype(self._of_models[int(len(self._of_models) * chance.random() ** 2)], self._target.dtype)
        elif not self._own:
            known = chance.choice(self._samples)
        return draw_case(self.generator(known), chance, most), known


@cache
def _corpus_by_kind() -> dict[str, list[Call]]:
    calls = defaultdict(list)
    for recorded in corpus():
        if not recorded.call.backward and any(spec.dtype == MODEL_DTYPE for spec in recorded.call.specs):
            calls[_kind(recorded.call)].append(recorded.call)
    return calls


def _kind(call: Call) -> str:
    """What calls of one op have in common, at whichever level they were seen."""
    name = re.sub(r"^_|^native_|_with_indices|_$", "", call.path[1])
    return f"{name} {len(call.specs[0].shape)} {call.args[6]}" if name == "convolution" else name
