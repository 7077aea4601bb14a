#!/usr/bin/env bash
# run.sh PROGRAM ARG...: runs one Windows program from start to end, inside the tree. Used by wine.sh.
set -euo pipefail

export WINEPREFIX=/tmp/prefix WINEDEBUG=${WINEDEBUG:--all}
# Take our dxcore.dll, and skip the offers to download Mono and Gecko.
export WINEDLLOVERRIDES='dxcore=n;mscoree,mshtml,winemenubuilder.exe='
# Wine takes the code page from the language, and needs UTF-8 to read the host's file names.
export LC_ALL=${WINE_RIG_LOCALE:-C}.UTF-8
if [[ $(locale charmap 2>&1) != UTF-8 ]]; then
  echo "wine.sh: WINE_RIG_LOCALE must be zh_CN or unset" >&2
  exit 2
fi

# Each file operation is several round trips to wineserver, and in a virtual machine one between cores is slow: on a
# single core torch imports twice as fast. Staying on the current core tends to keep overlapping runs apart.
current_core=$(cut -d ' ' -f 39 /proc/self/stat)
taskset --cpu-list --pid "${WINE_RIG_CORES:-$current_core}" $$ >/dev/null

# Wine writes the code page to the registry, so each run gets a copy of that and shares only drive C.
mkdir "$WINEPREFIX"
cp -a /prefix/{*.reg,.update-timestamp,dosdevices} "$WINEPREFIX"
ln -s /prefix/drive_c "$WINEPREFIX"

# Direct3D needs a display even to compute. Xvfb picks a free number and prints it when it is ready.
read -r display < <(exec Xvfb -displayfd 1 -nolisten tcp -noreset 2>/dev/null)
export DISPLAY=:$display

# Python under Wine dies at start-up if a standard stream is a file, so all three become pipes.
[[ -p /dev/stdin ]] || exec < <(:)
exec 3> >(cat)
stdout_copier=$!
exec 4> >(cat >&2 3>&-)
stderr_copier=$!

cd /job
status=0
wine "$@" >&3 2>&4 3>&- 4>&- || status=$?

# Wine's services hold the pipes open, and the last output is only certain once they close.
wineserver --kill || true
exec 3>&- 4>&-
wait "$stdout_copier" "$stderr_copier" || true
exit "$status"
