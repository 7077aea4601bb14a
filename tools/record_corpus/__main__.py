"""Run `python -m tools.record_corpus FOLDER` with transformers, timm, torchvision and diffusers installed.

Each architecture's recording is kept in FOLDER, so a second run records only those that are missing there.
Nothing is downloaded.
"""

import argparse
import gzip
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import torch

from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.checks.recorder import Recorder, RecordingMode
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.recording import RecordedCall, Recording, read_recording, write_recording
from pytest_amdgpu.suites.calls import corpus
from tools.record_corpus.architectures import Architecture, architectures, exercise
from tools.record_corpus.kernel_layers import with_layers
from tools.record_corpus.selection import select, users_of

_LIBRARIES = ("torch", "transformers", "timm", "torchvision", "diffusers")


def record(build: Architecture) -> list[Call]:
    """The distinct calls of one architecture."""
    calls: list[Call] = []
    torch.manual_seed(0)
    with RecordingMode(Recorder(calls.append, fakes_values=True, is_wanted=lambda *_: False)):
        model, inputs = build()
        torch.nn.Module.to(model, getattr(torch, corpus.MODEL_DTYPE))
    recorder = Recorder(calls.append, fakes_values=True)
    with recorder.watching_whole_ops(), RecordingMode(recorder):
        exercise(model, inputs)
    return calls


def main() -> None:
    """Records what is missing, and writes the corpus."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="record only the architectures whose names start with this")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    recorded = {}
    for name, build in architectures():
        path = options.folder / f"{name}.json"
        if not path.exists() and name.startswith(options.only):
            try:
                calls = record(build)
            except Exception as error:
                print(f"{name} is left out: {error!r:.200}", file=sys.stderr)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            write_recording(path, Recording(calls=[RecordedCall(call) for call in calls]))
        if path.exists():
            recorded[name] = [entry.call for entry in read_recording(path).calls]
    users = users_of(recorded)
    chosen = Recording(versions={name: version(name) for name in _LIBRARIES}, calls=with_layers(select(users), users))
    write_atomically(corpus.PATH, gzip.compress(chosen.encode(), mtime=0))
    print(f"{len(recorded)} architectures made {len(users)} distinct calls, and {len(chosen.calls)} were kept.")


if __name__ == "__main__":
    main()
