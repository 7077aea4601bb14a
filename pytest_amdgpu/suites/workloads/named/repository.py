"""Reads a model's files from a folder or the Hugging Face hub, and decides which weights are safe to load."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.suites.workloads.named.names import PICKLES, SAFETENSORS, NamedModel

_SHARD = re.compile(r"-\d+-of-\d+\.safetensors$")


class NotOnTheHub(SetupError):
    """The hub has no such repository, refuses it, or can't be reached."""


@dataclass(frozen=True)
class Weights:
    """Where a model's weights come from. By default, its library finds them under their usual name."""

    are_random: bool = False
    file: Path | None = None
    """A safetensors file that the library would not look for."""


def read_config(named: NamedModel, name: str) -> dict[str, Any] | None:
    """The contents of one of its JSON files, or None if it has no such file."""
    if (path := _fetch(named, name)) is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise SetupError(f"its {name} is not a JSON object ({error}). Correct it, or fetch it again.") from None


def find_weights(named: NamedModel, stem: str) -> Weights:
    """Finds safetensors weights, and refuses pickled ones unless they are trusted. `stem` is their usual name."""
    if named.layers:
        return Weights(are_random=True)
    usual = f"{stem}{SAFETENSORS}"
    if named.weights_file not in ("", usual) and not _SHARD.search(named.weights_file):
        if not (file := _fetch(named, named.weights_file)):
            raise SetupError(f"there is no {named.weights_file} in {named.repository}. Check the name.")
        return Weights(file=file)
    if _fetch(named, usual) or _fetch(named, f"{usual}.index.json"):
        return Weights()
    if file := _fetch(named, f"{stem}.fp16{SAFETENSORS}"):
        return Weights(file=file)
    if (folder := Path(named.repository, stem).parent).is_dir() and Path(named.repository).is_dir():
        others = sorted(folder.glob(f"*{SAFETENSORS}"))
        if len(others) > 1:
            raise SetupError(f"it has several files of weights. Name one of them: {', '.join(map(str, others[:5]))}.")
        if others or not any(path.suffix in PICKLES for path in folder.iterdir()):
            return Weights(file=others[0]) if others else Weights(are_random=True)
    if not named.trusts_remote_code:
        raise SetupError(
            "it has no safetensors weights, and pickled ones can run code when they are loaded. If you trust them, "
            "add --trust-remote-code. Or test it with random weights: --layers 2."
        )
    return Weights()


def _fetch(named: NamedModel, name: str) -> Path | None:
    if Path(named.repository).is_dir():
        return path if (path := Path(named.repository, name)).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(named.repository, name))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        if isinstance(error, errors.GatedRepoError):
            raise SetupError("it is gated. Accept its terms on the hub, and run `hf auth login`.") from None
        raise NotOnTheHub(
            f"it is no folder, and the hub does not give it ({type(error).__name__}). Check the name, which is "
            "OWNER/MODEL, and the connection; for a private model, run `hf auth login`."
        ) from None
