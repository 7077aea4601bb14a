"""A model's name, as the pytest process knows it."""

import re

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.privacy import without_paths

_FORMS = "hf:ID, timm:NAME, torchvision:NAME or MODULE:FUNCTION"


class NamedModel(msgspec.Struct, frozen=True):
    source: str
    """`hf`, `timm`, `torchvision`, or a module of the user's."""
    name: str
    layers: int | None = None
    """With these, it is made from its configuration and has random weights."""
    trusts_remote_code: bool = False

    @classmethod
    def parse(cls, text: str, layers: int | None, trusts_remote_code: bool) -> "NamedModel":
        text = re.sub(r"^(https://)?(huggingface\.co|hf\.co)/", "hf:", text.strip())
        source, colon, name = text.partition(":")
        if not (colon and source and name):
            guess = f"hf:{text}" if "/" in text else f"timm:{text.strip(':')}"
            raise SetupError(f"{text!r} does not say where the model is from. Give {_FORMS}, such as {guess}.")
        if layers and source != "hf":
            raise SetupError(f"only an hf: model can be cut down to a few layers, and {text} is none.")
        return cls(source, name.rstrip("/"), layers, trusts_remote_code)

    @property
    def label(self) -> str:
        """That of its cells. No curated workload has a colon in its own."""
        return f"{self.source}:{without_paths(self.name)}"
