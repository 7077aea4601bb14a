from model import make_batch, make_model, make_train_step

from pytest_amdgpu import Amd


def test_matches_cpu(amd: Amd) -> None:
    amd.assert_matches_cpu(make_model, make_batch()[0], backward=True)


def test_fp16(amd: Amd) -> None:
    amd.assert_fp16_safe(make_model, make_batch()[0])


def test_training_stays_on_the_gpu(amd: Amd) -> None:
    step = make_train_step(amd.device)
    with amd.no_cpu_fallback():
        step()
        step()


def test_training_does_not_leak(amd: Amd) -> None:
    amd.assert_no_leak(make_train_step(amd.device))


def test_speed(amd: Amd) -> None:
    amd.benchmark(make_train_step(amd.device), items=16)
