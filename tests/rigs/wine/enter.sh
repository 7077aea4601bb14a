#!/usr/bin/env bash
# enter.sh ROOT COMMAND...: runs a command in the Debian tree ROOT. Used by wine.sh.
# The command has mounts, a /tmp and process ids of its own. So two runs never share a wineserver, and the kernel
# ends whatever a run started when the command ends or this process is killed.
set -euo pipefail

# unshare ignores SIGTERM, so it runs as a child that dies with this shell.
# shellcheck disable=SC2016
setpriv --pdeathsig KILL unshare --mount --pid --fork --kill-child bash -ec '
  root=$1
  mount -t proc proc "$root/proc"
  mount -t tmpfs tmpfs "$root/tmp"
  mount --rbind /dev "$root/dev"
  mount --rbind /sys "$root/sys"
  # These name folders outside the tree. Wine aborts if TMPDIR does not exist.
  unset TMPDIR XDG_RUNTIME_DIR LD_LIBRARY_PATH
  HOME=/root PATH=$PATH:/usr/sbin:/usr/bin exec chroot "$@"' enter.sh "$@"
