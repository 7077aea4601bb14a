"""Runs the memory suite again and again on a healthy device, each time in a fresh process, and counts its alarms."""

import argparse

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.suites.protocol import Choices, recipes_of


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--backend", default="sim")
    options = parser.parse_args()
    recipes = recipes_of("memory", Choices(depth="quick"))
    device = Device.detect(Open(options.backend, None, True), 60, ["torch._dynamo"])
    measured = []
    try:
        for _ in range(options.runs):
            device.supervisor.worker.discard()
            measured += [recipe.measure(key, device) for key, recipe in recipes.items()]
    finally:
        device.close()
    alarms = [cell for cell in measured if cell.status != "pass"]
    for cell in alarms:
        print(cell.id, cell.status, cell.detail)
    print(f"{len(alarms)} alarms in {len(measured)} cells of {options.runs} runs")
    return int(bool(alarms))


if __name__ == "__main__":
    raise SystemExit(main())
