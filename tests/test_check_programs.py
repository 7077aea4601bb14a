"""`check` starts programs as people do, and names the call and the culprit when one fails."""

import json
import sys

import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.program.starting import program_from

pytestmark = pytest.mark.end_to_end

RANK = """
    import os, torch
    torch.distributed.init_process_group("nccl")
    rank = int(os.environ["LOCAL_RANK"])
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()).cuda(rank)
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        model(torch.ones(2, 4).cuda(rank)).sum().backward()
        optimizer.step()
"""
TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=1", "train.py")


@pytest.mark.parametrize(
    ("faults", "status", "lines"),
    [
        ("", 0, ["torchrun train.py: PASSED", "*Stopped after 3 optimizer steps*"]),
        (
            "unsupported@gelu_backward",
            1,
            [
                "*FAILED: it can't run on this device",
                "*At train.py:8*",
                "*works on the CPU: aten::gelu_backward(float32[[]2, 4[]] *",
            ],
        ),
        ("abort@gelu", 1, ["*died with SIGABRT, at train.py:8*", "*call was aten::gelu(float32[[]2, 4[]]) in *"]),
    ],
)
def test_a_launchers_rank_is_checked_and_a_failing_call_gets_a_script(pytester, check, faults, status, lines):
    result = check("--steps=3", *TORCHRUN, source=RANK, faults=faults)
    assert result.ret == status
    result.stdout.fnmatch_lines(lines)
    scripts = list(pytester.path.glob("amd-report/repro/*.py"))
    assert [pytester.runpython(script).ret != 0 for script in scripts] == [True] * status


@pytest.mark.parametrize(
    ("statement", "status", "lines"),
    [
        ("torch.cuda.comm.broadcast(x, [0])", 4, ["*NOT CHECKED: a limit of this tool", "*At train.py:3*"]),
        ("os.environ['LOCAL_RANK']", 1, ["*FAILED: an error", "*It expects a launcher*"]),
        ("assert x.sum() == 0", 1, ["*FAILED: an error"]),
    ],
)
def test_the_program_is_not_blamed_without_evidence(check, statement, status, lines):
    result = check("train.py", source=f"import os, torch.cuda.comm\nx = torch.ones(2).cuda() + 1\n{statement}")
    assert result.ret == status
    result.stdout.fnmatch_lines(lines)
    result.stdout.no_fnmatch_line("*own error*")


def test_an_error_in_a_call_that_is_not_compared_is_not_ours(check):
    result = check("train.py", source="import torch\ntorch.ones(4).cuda().view(3)")
    result.stdout.fnmatch_lines(["*FAILED: its own error", "*is invalid for input of size 4*"])


def test_sparse_tensors_run_and_are_reported_as_not_checked(check):
    source = """
        import torch

        def results(device):
            torch.manual_seed(0)
            embedding, graph = torch.nn.Embedding(5, 3, sparse=True).to(device), torch.eye(4).to_sparse().to(device)
            for _ in range(2):
                torch.sparse.mm(graph * 2, embedding(torch.tensor([0, 1, 1, 3]).to(device))).sum().backward()
            torch.optim.SparseAdam(embedding.parameters()).step()
            return embedding.weight, embedding.weight.grad.coalesce(), graph.to_dense().to_sparse().t()

        torch.testing.assert_close(results("cuda"), results("cpu"), check_device=False)
    """
    result = check("train.py", source=source)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*Not checked*sparse*"])


def test_a_program_that_hides_the_gpu_gets_none_but_the_shell_does_not_hide_it(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    source = "import os, torch\n{}\ntorch.ones(2, device='cuda' if torch.cuda.is_available() else 'cpu').sin()"
    assert check("train.py", source=source.format("")).ret == 0
    assert check("train.py", source=source.format("os.environ['CUDA_VISIBLE_DEVICES'] = '-1'")).ret == 4


def test_a_triton_kernel_is_a_blocker(check):
    pytest.importorskip("triton")
    source = """
        import torch, triton, triton.language as tl

        @triton.jit
        def fill(pointer):
            tl.store(pointer, 1.0)

        fill[(1,)](torch.ones(1, device="cuda"))
    """
    result = check("train.py", source=source)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*Blocker*A Triton kernel has no equivalent*train.py:7*", "*sim-rocm*"])


def test_flex_attention_runs(check):
    source = """
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        x = torch.randn(1, 2, 16, 16).cuda().requires_grad_()
        found, expected = flex_attention(x, x, x), torch.nn.functional.scaled_dot_product_attention(x, x, x)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)), atol=1e-4, rtol=0)
    """
    assert check("train.py", source=source).ret == 0


def test_a_notebook_runs_with_its_magics_and_installs_nothing(pytester, check):
    pytest.importorskip("IPython")
    sources = [
        "%matplotlib inline\n!pip install \\\n  something\nimport torch",
        "%time y = torch.ones(3).cuda() + 1",
        "import asyncio, os\nawait asyncio.sleep(0)\ndisplay(os.listdir())\ny.erf()",
    ]
    cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    cells.append({"cell_type": "code", "source": "y + y.cpu()", "outputs": [{"ename": "RuntimeError"}]})
    (pytester.mkdir("books") / "my book.ipynb").write_text(json.dumps({"cells": [{"cell_type": "markdown"}, *cells]}))
    result = check("books/my book.ipynb", faults="scale=2@erf")
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["*not run*!pip install*", "Wall time*", "*'my book.ipynb'*", "*aten::erf*at my book.ipynb cell 4:4*"]
    )
    result.stdout.fnmatch_lines(["*cell 5 raised RuntimeError, as its saved*", "*FAILED: wrong ops", "*To its end*"])
    result.stdout.no_fnmatch_line("*Traceback*")


def test_an_idle_server_gets_a_verdict_on_the_requests_that_it_has_served(check):
    source = """
        import http.client, http.server, threading, torch
        model = torch.nn.Linear(4, 1).cuda()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                model(torch.ones(1, 4).cuda())

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        client = http.client.HTTPConnection(*server.server_address)
        client.request("GET", "/")
        server.serve_forever()
    """
    result = check("--amd-timeout=12", "train.py", source=source)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*send it requests now*", "*PASSED", "*Stopped after 1 model call, since*waiting*"])


def test_a_thread_that_is_older_than_torch_is_checked_too(check):
    source = """
        import queue, threading
        jobs = queue.Queue()
        worker = threading.Thread(target=lambda: jobs.get()())
        worker.start()
        import torch

        def job():
            with torch.inference_mode():
                x = torch.ones(3).cuda()
            x.erf()

        jobs.put(job)
    """
    result = check("train.py", source=source, faults="scale=2@erf")
    result.stdout.fnmatch_lines(["*FAILED: wrong ops", "*aten::erf*"])


def test_what_people_type_names_a_program(pytester):
    pytester.makepyfile(train="")
    launcher = pytester.path / "launch"
    launcher.write_text(f"#!{sys.executable}\n")
    launcher.chmod(0o755)
    typed = {
        "train.py": ["python3", "./train.py", "-x"],
        "python train.py": ["python", "-u", "train.py"],
        "-m tool": ["python", "-m", "tool", "train.py"],
        "pytest train.py": ["pytest", "-q", "train.py"],
        "launch": ["launch", "absent.py"],
    }
    assert [program_from(words).name for words in typed.values()] == list(typed)
    pytester.makefile(".ipynb", broken="{")
    with pytest.raises(SetupError, match="can't be read as a notebook"):
        program_from(["broken.ipynb"])
