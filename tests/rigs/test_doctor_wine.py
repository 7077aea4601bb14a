"""The doctor in Windows Python, with the real DirectML.dll, under Wine."""

import json

DOCTOR = ("-m", "pytest_amdgpu", "doctor")


def test_a_radeon_is_usable_though_only_a_stand_in(windows):
    radeon = "VideoPciVendorID=0x1002,VideoPciDeviceID=0x73bf"
    variables = {"WINE_D3D_CONFIG": radeon, "HSA_OVERRIDE_GFX_VERSION": "10.3.0", "SHELL": ""}
    status, output = windows.python(*DOCTOR, "--json", WINE_RIG_LOCALE="zh_CN", **variables)
    diagnosis = json.loads(output)
    facts, findings = diagnosis["facts"], diagnosis["findings"]
    assert (status, diagnosis["usable"], facts["system"]["os"]) == (0, ["directml"], "Windows")
    assert [(gpu["pci_id"], gpu["target"]) for gpu in facts["gpus"]] == [("1002:73bf", "gfx1030")]
    assert [step["status"] for step in facts["probes"]["directml"]["steps"]] == ["pass"] * 11
    assert [finding["id"] for finding in findings] == ["override-on-windows", "not-amd-hardware"]
    assert findings[0]["fix"].endswith("Remove-Item Env:HSA_OVERRIDE_GFX_VERSION")


def test_another_vendors_card_and_an_access_violation_in_the_import(windows):
    (windows.path / "torch.py").write_text("import faulthandler; faulthandler._read_null()")
    status, output = windows.python(*DOCTOR)
    text = " ".join(output.split())
    assert status == 1
    assert "ERROR torch-import-fails `import torch` fails: the process died with 0xC0000005" in text
    assert "The system lists no AMD GPU, only NVIDIA" in text
