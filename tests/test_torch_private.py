import re
from pathlib import Path

import pytest

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import SetupError


def test_a_name_that_has_moved_says_what_to_do(monkeypatch):
    monkeypatch.setitem(torch_private.PLACES, "gone", "torch._C:_gone")
    with pytest.raises(SetupError, match=r"has no torch\._C\._gone.*Upgrade pytest-amdgpu"):
        torch_private.gone()


def test_no_other_module_reaches_into_torch():
    package = Path(torch_private.__file__).parents[1]
    reaching = re.compile(r"torch\._C\b|from torch[\w.]*\._")
    found = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if reaching.search(path.read_text("utf-8"))
    }
    # The doctor has to work with any torch, so it guards its own two uses.
    assert found == {"base/torch_private.py", "suites/ops/opinfo.py", "doctor/child.py"}
