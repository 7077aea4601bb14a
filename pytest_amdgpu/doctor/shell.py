"""Commands as the user's shell and installer spell them."""

from pytest_amdgpu.doctor.facts import System


def set_variable(system: System, name: str, value: str) -> str:
    """Spells the command that sets an environment variable."""
    forms = {
        "powershell": f'$env:{name} = "{value}"',
        "cmd": f'set "{name}={value}"',
        "fish": f"set -gx {name} {value}",
        "csh": f"setenv {name} {value}",
    }
    return forms.get(_dialect(system), f"export {name}={value}")


def unset_variable(system: System, name: str) -> str:
    """Spells the command that removes an environment variable."""
    forms = {
        "powershell": f"Remove-Item Env:{name}",
        "cmd": f'set "{name}="',
        "fish": f"set -e {name}",
        "csh": f"unsetenv {name}",
    }
    return forms.get(_dialect(system), f"unset {name}")


def install(system: System, *arguments: str) -> str:
    """Spells the pip or uv command that installs packages, quoted for the shell."""
    quoted = [f'"{argument}"' if set(argument) & set("[<>*!,") else argument for argument in arguments]
    return " ".join(["uv pip install" if system.installer == "uv" else "python -m pip install", *quoted])


def uninstall(system: System, *names: str) -> str:
    """Spells the pip or uv command that removes packages."""
    return " ".join(["uv pip uninstall" if system.installer == "uv" else "python -m pip uninstall -y", *names])


def if_it_succeeds(system: System, first: str, second: str) -> str:
    """Windows PowerShell has no `&&`."""
    return f"{first}; if ($?) {{ {second} }}" if _dialect(system) == "powershell" else f"{first} && {second}"


def new_environment(system: System, folder: str, python: str = "") -> list[str]:
    """Makes and activates a virtual environment, with the given version of Python or else with this one."""
    windows = system.os == "Windows"
    if system.installer == "uv":
        make = f"uv venv --python {python} {folder}" if python else f"uv venv {folder}"
    else:
        make = f"{f'py -{python}' if windows and python else f'python{python}'} -m venv {folder}"
    scripts = f"{folder}/{'Scripts' if windows else 'bin'}"
    forms = {
        "powershell": f"./{scripts}/Activate.ps1",
        "cmd": f"{folder}\\Scripts\\activate.bat",
        "fish": f"source {scripts}/activate.fish",
        "csh": f"source {scripts}/activate.csh",
    }
    return [make, forms.get(_dialect(system), f". {scripts}/activate")]


def _dialect(system: System) -> str:
    shell = system.shell or ("powershell" if system.os == "Windows" else "sh")
    return {"pwsh": "powershell", "tcsh": "csh"}.get(shell, shell)
