"""Reads a model's name. This runs in the pytest process, so it imports no library of models."""

import os
import re
from pathlib import Path

import msgspec

from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.results.privacy import without_paths

CONFIGS = ("config.json", "model_index.json")
SAFETENSORS = ".safetensors"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_FORMS = "a hub id, a folder, a torchvision or timm name, or MODULE:FUNCTION"
_HUB_ADDRESS = re.compile(r"^(?:https://)?(?:huggingface\.co|hf\.co)/(.+?)(?:/tree/main)?/?$")


class NamedModel(msgspec.Struct, frozen=True):
    """A model that the user named, and how it is to be loaded."""

    source: str
    """`hf`, `timm`, `torchvision`, a module of the user's, or "" for a bare word."""
    name: str
    layers: int | None = None
    """With these, it is made from its configuration and has random weights."""
    trusts_remote_code: bool = False
    is_timed: bool = True
    """Whether the run has the throughput suite, which also trains it on the CPU."""

    @classmethod
    def parse(cls, text: str, layers: int | None, trusts_remote_code: bool, is_timed: bool = True) -> "NamedModel":
        text = _HUB_ADDRESS.sub(r"hf:\1", text.strip())
        source, colon, name = text.partition(":") if text.startswith(("hf:", "timm:")) else text.rpartition(":")
        if source == "timm" and name.startswith(("hf_hub:", "hf-hub:")):  # timm's own way to name a repository
            source, name = "hf", name.partition(":")[2]
        if not colon or Path(text).drive == f"{source}:":
            source, name = "" if _is_a_bare_word(text) else "hf", text
        if not name or (colon and not source):
            raise SetupError(f"{text!r} names no model. Give {_FORMS}.")
        if layers and source not in ("hf", ""):
            raise SetupError(f"only an hf: model can be cut down to a few layers, and {text} is none.")
        return cls(source, _place(name) if source == "hf" else name, layers, trusts_remote_code, is_timed)

    @property
    def label(self) -> str:
        """The name of its cells. No curated workload has a colon in its own."""
        return f"{self.source or 'auto'}:{without_paths(self.name)}"

    @property
    def repository(self) -> str:
        """The folder or the hub id that holds its configuration."""
        return (os.path.dirname(self.name) or ".") if self.weights_file else self.name

    @property
    def weights_file(self) -> str:
        """The file in that repository, if the user named one."""
        return os.path.basename(self.name) if self.name.endswith(SAFETENSORS) else ""


def _is_a_bare_word(text: str) -> bool:
    """A folder that merely has a model's name, and no configuration, does not hide that model."""
    is_here = os.path.isfile(text) or any(os.path.isfile(os.path.join(text, name)) for name in CONFIGS)
    return bool(re.fullmatch(r"\w[\w.-]*", text)) and not is_here and not text.endswith((SAFETENSORS, ".py", *PICKLES))


def _place(name: str) -> str:
    """Checks a hub id, a folder or a file as far as that is possible without the hub."""
    name = os.path.expanduser(name).rstrip("/") or "/"
    path = Path(name)
    if name.endswith(".py") and os.path.isfile(name):
        raise SetupError(f"{name} is a program. Name the function that returns its model, as in {name}:build.")
    if os.path.isfile(name):
        if path.name in CONFIGS:
            return str(path.parent)
        if path.suffix != SAFETENSORS:
            why = "is a pickle, which can run code when it is loaded" if path.suffix in PICKLES else "can't be loaded"
            raise SetupError(
                f"{name} {why}. Give a safetensors file beside its config.json, or a MODULE:FUNCTION that loads this."
            )
    elif not os.path.isdir(name) and not _may_be_on_the_hub(name):
        beside = [str(other) for other in path.parent.iterdir()] if os.path.isdir(path.parent) else []
        near = unknown_name("file or folder", str(path), beside, lists_all=False)
        raise SetupError(f"{near} Give {_FORMS}.")
    return name


def _may_be_on_the_hub(name: str) -> bool:
    if name.endswith(SAFETENSORS):
        return (
            name.count("/") == 2 and _may_be_on_the_hub(folder := os.path.dirname(name)) and not os.path.isdir(folder)
        )
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not name.endswith((".py", *PICKLES))
