#!/usr/bin/env bash
# Windows Python with the real torch-directml and DirectML.dll, on Wine 10 and Mesa lavapipe. See ../README.md.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: wine.sh setup DIR            build the rig in DIR, or finish or update it
       wine.sh pip DIR PACKAGE...   install Windows wheels; pip's options are allowed
       wine.sh python DIR ARG...    run python.exe in DIR/root/job
END
  exit 2
}

fail() {
  echo "wine.sh: $1" >&2
  exit 2
}

# Runs a step unless it has finished before with the same code and input files.
step() {
  local name=$1 fingerprint
  shift
  fingerprint=$({ declare -f "$name" && cat /dev/null "$@"; } | sha256sum)
  [[ -f $stamps/$name && $(<"$stamps/$name") == "$fingerprint" ]] && return
  echo "wine.sh: $name" >&2
  rm -f "$stamps/$name"
  "$name"
  echo "$fingerprint" >"$stamps/$name"
}

# Debian 13, for Wine 10: under Debian 12's Wine 8, DirectML's kernels silently return garbage.
bootstrap_debian() {
  rm -rf --one-file-system "$root" # the stamps go too, so every later step is redone
  mkdir -p "$stamps" "$root/job"
  unshare --mount debootstrap --variant=minbase trixie "$root"
}

install_wine() {
  DEBIAN_FRONTEND=noninteractive "$here/enter.sh" "$root" sh -ec '
    dpkg --configure -a
    apt-get update -q
    apt-get install -y -q --fix-broken --no-install-recommends \
      wine wine64 mesa-vulkan-drivers libvulkan1 libgl1 libglx-mesa0 libgl1-mesa-dri xvfb xauth locales
    apt-get clean
    localedef -i zh_CN -f UTF-8 zh_CN.UTF-8'
}

create_prefix() {
  rm -rf "$root/prefix"
  WINEPREFIX=/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=' LC_ALL=C.UTF-8 \
    "$here/enter.sh" "$root" sh -ec 'xvfb-run -a sh -ec "wine wineboot --init; wineserver --wait"; exit'
}

install_python() {
  rm -rf "$root/python" "$stamps"/{build_dxcore,link_site,compiled}
  CONDA_SUBDIR=win-64 micromamba create -y -q -p "$root/python" --platform win-64 -c conda-forge python=3.11
}

build_dxcore() {
  x86_64-w64-mingw32-gcc -O2 -Wall -Werror -shared "$here/dxcore.c" -ldxgi -ld3d12 -o "$root/python/dxcore.dll"
}

# A .pth file leaves PYTHONPATH to the caller.
link_site() {
  printf '%s\n' 'import site; site.addsitedir(r"Z:\site")' >"$root/python/Lib/site-packages/rig.pth"
}

# torch 2.4.1 for Windows does not work with NumPy 2.
install_wheels() {
  # The host compiles several times faster than Wine, but only Python 3.11's byte-code is of use.
  local compile=--no-compile
  [[ $(python3 --version) == 'Python 3.11.'* ]] && compile=--compile
  python3 -m pip install -q --upgrade "$compile" --target "$root/site" --constraint <(echo 'numpy<2') \
    --platform win_amd64 --python-version 3.11 --only-binary=:all: "$@"
}

# pip reads environment markers for the host. It would add CUDA's Linux libraries to torch and miss pytest's colorama,
# so the dependencies are listed by hand.
install_torch() {
  install_wheels --no-deps torch==2.4.1 torchvision==0.19.1 torch-directml==0.2.5.dev240914
}

install_libraries() {
  install_wheels colorama filelock fsspec networkx numpy pillow sympy typing_extensions \
    expecttest jinja2 msgspec packaging psutil pytest pytest-benchmark pytest-html pytest-xdist
}

# Replaces this process, so that killing wine.sh ends the run.
windows_python() {
  exec "$here/enter.sh" "$root" bash -c "$(<"$here/run.sh")" run.sh /python/python.exe "$@"
}

# Without this, every run under PYTHONDONTWRITEBYTECODE would compile torch again.
compile_new_modules() {
  local newer=() paths
  [[ -e $stamps/compiled ]] && newer=(-cnewer "$stamps/compiled")
  mapfile -t paths < <(cd "$root" && find python/Lib site/* -maxdepth 0 "${newer[@]}" -printf 'Z:/%p\n')
  ((${#paths[@]})) || return 0
  echo "wine.sh: compile_new_modules" >&2
  # Not `-m compileall`, which fails because a few files are meant for other Python versions.
  (windows_python -W ignore -c '
import compileall, os, sys
for path in sys.argv[1:]:
    compile_path = compileall.compile_dir if os.path.isdir(path) else compileall.compile_file
    compile_path(os.path.abspath(path), quiet=2)' "${paths[@]}" </dev/null)
  touch "$stamps/compiled"
}

# Makes a second setup or pip wait for the first.
lock() {
  exec 9<"$dir"
  flock 9
}

setup() {
  [[ ! -e $root || -d $stamps ]] || fail "$root exists and was not made by this script"
  mkdir -p "$stamps"
  lock
  step bootstrap_debian
  step install_wine
  step create_prefix
  step install_python
  step build_dxcore "$here/dxcore.c"
  step link_site
  step install_torch
  step install_libraries
  compile_new_modules
}

require_setup() {
  [[ -e $stamps/compiled ]] || fail "run 'wine.sh setup $dir' first"
}

(($# >= 2)) || usage
((EUID == 0)) || fail "must run as root, for chroot"
verb=$1
here=$(dirname "$(realpath "$0")")
dir=$(realpath -m "$2")
root=$dir/root
stamps=$root/stamps
shift 2

case $verb in
setup) setup ;;
pip)
  require_setup
  lock
  install_wheels "$@"
  compile_new_modules
  ;;
python)
  require_setup
  windows_python "$@"
  ;;
*) usage ;;
esac
