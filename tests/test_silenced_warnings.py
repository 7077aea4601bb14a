"""A fallback is seen whatever the user's code does with warnings."""

import pytest

pytestmark = pytest.mark.end_to_end

TESTS = """
import contextlib, pickle, warnings, pytest, torch

@contextlib.contextmanager
def filtered(action):
    with warnings.catch_warnings():
        warnings.simplefilter(action)
        yield

@contextlib.contextmanager
def reset_and_ignored():
    warnings.resetwarnings()
    warnings.filterwarnings("ignore", category=UserWarning)
    yield

@contextlib.contextmanager
def raised_and_caught():
    with contextlib.suppress(UserWarning), filtered("error"):
        yield

@contextlib.contextmanager
def never_shown():
    warnings.showwarning = lambda *args: None
    yield

WAYS = {
    "ignore": lambda: filtered("ignore"),
    "once": lambda: filtered("once"),
    "error": raised_and_caught,
    "reset": reset_and_ignored,
    "record": lambda: warnings.catch_warnings(record=True),
    "warns": lambda: pytest.warns(UserWarning, match="fall back"),
    "showwarning": never_shown,
    "outside": contextlib.nullcontext,
}

@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_seen(amd, way):
    x = torch.ones(2).to(amd.device)
    with pytest.raises(AssertionError, match=r"aten::lgamma[.a-z]*, 1 call, from test_user.py"):
        with amd.no_cpu_fallback(), WAYS[way]():
            x.lgamma()
    with amd.no_cpu_fallback(allow=["lgamma"]), WAYS[way]():
        x.lgamma()

def test_the_users_filters_still_work(amd):
    before = list(warnings.filters)
    with amd.no_cpu_fallback(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "hidden")
        warnings.warn("hidden"), warnings.warn("shown")
        pickle.dumps(warnings.filters)
    assert ([str(warning.message) for warning in caught], warnings.filters) == (["shown"], before)

@pytest.mark.amd_no_cpu_fallback
def test_marked(amd_device):
    warnings.simplefilter("ignore")
    torch.ones(2).to(amd_device).lgamma()
"""

WITH_NO_WARNING_AT_ALL = """
def test_unwarned(amd, monkeypatch):
    monkeypatch.setattr(warnings, "warn", lambda *args, **kwargs: None)
    with pytest.raises(AssertionError, match="aten::lgamma.out, 2 calls"), amd.no_cpu_fallback():
        torch.set_warn_always(False)
        torch.ones(2).to(amd.device).lgamma().lgamma()
"""


@pytest.mark.parametrize(
    ("backend", "faults", "more", "passed"),
    [("sim-directml", "", WITH_NO_WARNING_AT_ALL, 10), ("sim", "fall_back=warning@lgamma", "", 9)],
    ids=["a prediction", "a device that only warns"],
)
def test_silencing_warnings_hides_no_fallback(pytester, run_pytest, backend, faults, more, passed):
    pytester.makepyfile(test_user=TESTS + more)
    result = run_pytest(f"--amd-backend={backend}", "-W", "ignore", "-rf", faults=faults)
    result.assert_outcomes(passed=passed, failed=1)
    result.stdout.fnmatch_lines(["FAILED test_user.py::test_marked*aten::lgamma*"])
