#!/usr/bin/env bash
# Builds the null adapter into DIR. Use it with LD_LIBRARY_PATH=DIR; ../README.md lists the switches.
set -euo pipefail
out=${1:?usage: build.sh DIR}
here=$(dirname "$0")

mkdir -p "$out"
# COM fixes each method's signature, so many parameters go unused.
gcc -O2 -Wall -Wextra -Wno-unused-parameter -Werror -D_GNU_SOURCE -shared -fPIC \
  -isystem /usr/include/wsl/stubs -isystem /usr/include/directx \
  -Wl,--version-script="$here/exports.map" "$here"/*.c -o "$out/libd3d12.so"
# One library under both names, so that DXCore can report the memory that Direct3D allocates.
ln -sf libd3d12.so "$out/libdxcore.so"
