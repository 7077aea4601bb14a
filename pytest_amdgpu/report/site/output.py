"""The site's folder. It changes only once the whole site is built, and only the files of an earlier build go."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import decode_text, write_atomically
from pytest_amdgpu.results.storage import MATRIX_JSON

MANIFEST = ".pytest-amdgpu-site"


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to build in, and then moves what it holds into `folder`."""
    if folder.exists() and not folder.is_dir():
        raise SetupError(f"cannot write the site to {folder}: it is a file. Give --out a folder.")
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The draft is a folder inside the temporary one, whose own permissions let nobody else read it.
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as private:
            draft = Path(private, "site")
            draft.mkdir()
            yield draft
            _publish(draft, folder)
    except OSError as error:
        raise SetupError(
            f"cannot write the site to {folder}: {error.strerror}. Free some space, close any program that has "
            "its files open, or choose another folder."
        ) from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if the build failed, and left it empty


def published_runs(folder: Path) -> list[Path]:
    """The matrices of the site that is already there."""
    try:
        listed = _listed(folder)
    except OSError as error:
        raise SetupError(f"cannot read {folder / MANIFEST}: {error.strerror}. Choose another folder.") from None
    return [
        path for path in sorted(folder.glob(f"runs/*/{MATRIX_JSON}")) if path.relative_to(folder).as_posix() in listed
    ]


def _listed(folder: Path) -> set[str]:
    manifest = folder / MANIFEST
    return set(decode_text(manifest.read_bytes()).splitlines()) if manifest.exists() else set()


def _publish(draft: Path, folder: Path) -> None:
    new = {path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()}
    manifest, old = folder / MANIFEST, _listed(folder)
    for name in sorted(new - old):
        if (folder / name).exists() and not name.startswith("runs/"):  # a run's folder is named after its content
            raise SetupError(
                f"{folder / name} is not part of an earlier site, and would be overwritten. "
                "Move it, or choose another folder."
            )
    _record(manifest, old | new)
    for name in sorted(new, key=lambda name: name == "index.html"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(draft / name, folder / name)
    for path in [path for part in ("runs/*/*", "badges/*") for path in folder.glob(part)]:
        name = path.relative_to(folder).as_posix()
        if name in old and name not in new:
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    _record(manifest, new)


def _record(manifest: Path, names: set[str]) -> None:
    write_atomically(manifest, "".join(f"{name}\n" for name in sorted(names)).encode())
