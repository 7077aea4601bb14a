import os
import shutil
import sys
from pathlib import Path

import machines as m
import pytest

from pytest_amdgpu.backends import tables
from pytest_amdgpu.doctor import listings, packages, sysfs, system
from pytest_amdgpu.doctor.collect import collect
from pytest_amdgpu.doctor.facts import Gpu, Package

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds Linux's sysfs")

NOBODY = 65534
NODES = "sys/class/kfd/kfd/topology/nodes"
VIRTUAL = r'{"Name": "Parsec {Virtual} Display", "PNPDeviceID": "ROOT\\DISPLAY\\0000", "AdapterRAM": null}'


def test_kfd_and_drm_describe_each_card_once(tmp_path):
    m.linux_tree(tmp_path, [m.RX_6600, m.RAPHAEL])
    m.pci_device(tmp_path, 9, 0x10DE, 0x2204, 0x030000, "nouveau")
    m.pci_device(tmp_path, 10, 0x1A03, 0x2000, 0x030000, "ast")  # a server's console
    m.write(
        tmp_path, {"usr/share/libdrm/amdgpu.ids": "1.0.0\n73FF,\tC1,\tRX 6600 XT\n73FF,\tC7,\tAMD Radeon RX 6600\n"}
    )
    raphael, to_hip = "AMD Radeon graphics (Ryzen 7000 or 9000 desktop)", {"render_node": "ok", "uuid": "GPU-"}
    assert sysfs.linux_gpus(tmp_path) == [
        Gpu(
            "AMD Radeon RX 6600",
            "AMD",
            "1002:73ff",
            "gfx1032",
            False,
            8 << 30,
            "amdgpu",
            1,
            address="0000:03:00.0",
            **to_hip,
        ),
        Gpu(raphael, "AMD", "1002:164e", "gfx1036", True, 1 << 29, "amdgpu", 2, address="0000:04:00.0", **to_hip),
        Gpu("NVIDIA GPU 10de:2204", "NVIDIA", "10de:2204", driver="nouveau"),
    ]


@pytest.mark.parametrize(
    ("version", "target"),
    [(90010, "gfx90a"), (90012, "gfx90c"), (80003, "gfx803"), (110501, "gfx1151"), (130000, "gfx1300")],
)
def test_a_card_with_an_unknown_id_gets_the_kernels_target(tmp_path, version, target):
    [gpu] = sysfs.linux_gpus(m.linux_tree(tmp_path, [m.FUTURE._replace(gfx_target_version=version)]))
    assert gpu.target == target


def test_many_nodes_are_in_numerical_order_and_an_unreadable_one_is_not_rocms(tmp_path):
    m.linux_tree(tmp_path, [m.MI300X] * 11)
    (tmp_path / NODES / "2/properties").unlink()
    assert [gpu.kfd_node for gpu in sysfs.linux_gpus(tmp_path)] == [1, *range(3, 12), None]


def test_a_container_that_is_given_one_render_node_uses_only_that_card(tmp_path):
    (m.linux_tree(tmp_path, [m.RX_6600, m.RX_7900_XT], docker=True) / "dev/dri/renderD128").unlink()
    assert [(gpu.target, gpu.kfd_node) for gpu in sysfs.linux_gpus(tmp_path)] == [("gfx1032", None), ("gfx1100", 2)]


def test_without_kfd_the_pci_id_gives_the_target(tmp_path):
    shutil.rmtree(m.linux_tree(tmp_path, [m.VEGA_8_PICASSO, m.VEGA_8_CEZANNE]) / NODES)
    assert [(gpu.target, gpu.problem) for gpu in sysfs.linux_gpus(tmp_path)] == [("gfx902", ""), ("gfx90c", "")]


def test_a_card_kept_for_a_virtual_machine(tmp_path):
    [gpu] = sysfs.linux_gpus(m.linux_tree(tmp_path, [m.MI300X], driver="vfio-pci"))
    assert (gpu.target, gpu.problem) == ("gfx942", "it is bound to vfio-pci")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("AMD Radeon RX 6800M", "gfx1031"),
        ("AMD Radeon RX 6800 XT", "gfx1030"),
        ("AMD Radeon RX 7700S", "gfx1102"),
        ("AMD Radeon RX 7700 XT", "gfx1101"),
        ("AMD Radeon RX 5700 XT", "gfx1010"),
        ("Radeon RX 570 Series", "gfx803"),
        ("AMD Radeon(TM) 8060S Graphics", "gfx1151"),
        ("AMD Radeon 780M Graphics", "gfx1103"),
        ("AMD Radeon(TM) Vega 8 Graphics", ""),
        ("AMD Radeon(TM) Graphics", ""),
    ],
)
def test_names_give_a_target_only_where_they_are_unambiguous(name, target):
    assert tables.target_of("1002:0000", name) == target


@pytest.mark.parametrize(
    ("kernel", "files", "variables", "expected"),
    [
        ("6.8.0-45-generic", {}, {}, ("Linux", "")),
        ("6.6.87.2-microsoft-standard-WSL2", {".dockerenv": ""}, {}, ("WSL2", "Docker")),
        ("6.12.0-custom", {"dev/dxg": ""}, {}, ("WSL2", "")),
        ("4.4.0-19041-Microsoft", {}, {}, ("WSL1", "")),
        ("6.8.0", {"run/.containerenv": ""}, {}, ("Linux", "Podman")),
        ("6.8.0", {"proc/1/cgroup": "12:pids:/docker/3f2a"}, {}, ("Linux", "Docker")),
        ("6.8.0", {}, {"KUBERNETES_SERVICE_HOST": "cluster"}, ("Linux", "Kubernetes")),
    ],
)
def test_wsl_and_containers_are_recognised(tmp_path, kernel, files, variables, expected):
    m.write(m.linux_tree(tmp_path, [], kernel=kernel), files)
    described = system.describe_system(tmp_path, variables)
    assert (described.os, described.container) == expected


def test_access_is_tested_and_only_amds_render_nodes_count(tmp_path, monkeypatch):
    m.write(m.linux_tree(tmp_path, [m.RX_6600], nodes=["kfd"]), {"dev/dri/renderD129": ""})
    m.link(tmp_path / "sys/class/drm/renderD129/device", m.pci_device(tmp_path, 2, 0x8086, 0x4680, 0x030000, "i915"))
    (tmp_path / "dev/kfd").chmod(0o440)
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    user = os.getuid()
    os.setresuid(user or NOBODY, -1, user)  # root may open anything, and access() goes by the real user
    try:
        described = system.describe_system(Path(), {})
    finally:
        os.setresuid(user, -1, user)
    assert described.nodes == {"/dev/kfd": "denied", "/dev/dri": "missing", "/dev/dxg": "missing"}
    assert described.node_groups == [(tmp_path / "dev/kfd").stat().st_gid]


def test_only_variables_that_matter_are_kept():
    relevant = {"HIP_VISIBLE_DEVICES": "", "HSA_OVERRIDE_GFX_VERSION_2": "10.3.0", "DML_GRAPH_COMPILER": "1"}
    others = {"ROCM_CI_TOKEN": "secret", "HOME": "/home/x", "LD_LIBRARY_PATH": "/srv/project/lib:/opt/rocm/lib"}
    assert system.relevant_variables(relevant | others) == relevant | {"LD_LIBRARY_PATH": "/opt/rocm/lib"}


def test_video_controllers_in_all_their_shapes():
    one = m.video_controllers([m.RX_6750_XT])
    # AdapterRAM says 4 GiB for this 12 GiB card.
    card = Gpu("AMD Radeon RX 6750 XT", "AMD", "1002:73df", "gfx1031", driver="32.0.21013.1000")
    assert listings.parse_video_controllers(one) == [card]
    assert listings.parse_video_controllers(f"WARNING: a profile's banner\r\n[{VIRTUAL},{one}]") == [card]
    assert listings.parse_video_controllers("Get-CimInstance : Access denied\r\nAt line:1 char:1") == []
    igpu, disabled = listings.parse_video_controllers(
        m.video_controllers([m.RAPHAEL, m.RX_7900_XT], ConfigManagerErrorCode=22)
    )
    assert (igpu.integrated, igpu.memory_bytes, disabled.problem) == (True, 1 << 29, "it is disabled in Device Manager")


def test_dxcore_gives_the_memory_and_windows_the_cards_that_do_not_work():
    listed, broken = Gpu("A", "AMD", "1002:164e"), Gpu("B", "AMD", "1002:744c", problem="code 43")
    measured = Gpu("A", "AMD", "1002:164e", memory_bytes=1)
    assert listings.merge_adapters([listed, broken], [measured]) == [measured, broken]


def test_nvidia_smi():
    first, second = listings.parse_nvidia_smi("NVIDIA L4, 550.120, 23034\r\nNVIDIA GB10, 580.95.05, [N/A]\r\n")
    assert (first.driver, first.memory_bytes >> 20, second.name, second.memory_bytes) == (
        "550.120",
        23034,
        "NVIDIA GB10",
        None,
    )
    assert listings.parse_nvidia_smi("NVIDIA-SMI has failed because it couldn't communicate with the driver.") == []
    assert listings.parse_nvidia_smi("Failed to initialize NVML: Driver/library version mismatch")[0].problem


def test_wsl_asks_the_hosts_powershell_and_gives_up_on_a_program_that_hangs(tmp_path, monkeypatch):
    root = m.linux_tree(tmp_path / "root", [], kernel="6.6.87.2-microsoft-standard-WSL2", nodes=["dxg"])
    m.write(root, {"opt/rocm-7.2.0/lib/librocdxg.so.1": ""})
    (tmp_path / "output").write_bytes(m.video_controllers([m.RX_7900_XT], Name="Radeon™").encode("cp1252"))
    m.write(tmp_path, {"powershell.exe": f"#!/bin/sh\ncat {tmp_path}/output", "nvidia-smi": "#!/bin/sh\nsleep 600"})
    for program in ("powershell.exe", "nvidia-smi"):
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("pytest_amdgpu.doctor.collect.installed_packages", dict)
    facts = collect(2, root=root)
    assert ([gpu.target for gpu in facts.gpus], facts.system.has_rocdxg) == (["gfx1100"], True)


def test_packages_are_read_from_their_metadata(tmp_path, monkeypatch):
    vision = [
        "Name: torchvision\nVersion: 0.22.1\nRequires-Python: >=3.9",
        "Requires-Dist: torch (==2.7.1)\nRequires-Dist: pillow>=5\nRequires-Dist: numpy<1; extra == 'old'",
        "Requires-Dist: not a requirement\nProvides-Extra: device-gfx1100",
    ]
    files = {
        "torchvision-0.22.1.dist-info/METADATA": "\n".join(vision),
        "torchvision/version.py": "__version__ = '0.22.1+cu126'",
        "torch_npu-2.7.dist-info/METADATA": "Name: torch-npu\nVersion: 2.7",
        "torch_npu-2.7.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload",
        "amdsmi-7.0.2.dist-info/RECORD": "",
        "private_project-1.dist-info/METADATA": "Name: private-project\nVersion: 1",
        "torch/lib/left-by-an-uninstall": "",
        "pytorch_ocl/__init__.py": "",
    }
    m.write(tmp_path, files)
    standard_library = os.path.dirname(os.__file__)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path), standard_library, f"{standard_library}/lib-dynload"])
        found = packages.installed_packages()
    assert found == {
        "amdsmi": Package(""),
        "pytorch-ocl": Package(""),
        "torch-npu": Package("2.7", autoloads=True),
        "torchvision": Package("0.22.1+cu126", {"python": ">=3.9", "torch": "==2.7.1"}, device_extras=True),
    }
