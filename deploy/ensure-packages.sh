#!/usr/bin/env bash
# Installs the Debian packages that `make` needs, with sudo unless it runs as root.
# Usage: ensure-packages.sh PACKAGE[:COMMAND]...   A package whose COMMAND is on PATH is not installed.
set -euo pipefail

has_command() { command -v "$1" >/dev/null; }

exit_with_instructions() {
  echo "$1" >&2
  echo "Install these packages, or your system's equivalents, then run make again: ${descriptions[*]}" >&2
  exit 1
}

packages=() commands=() descriptions=()
for argument; do
  if [[ $argument != *:* ]]; then
    descriptions+=("$argument")
  elif has_command "${argument#*:}"; then
    continue
  else
    commands+=("${argument#*:}")
    descriptions+=("${argument%:*} (for the command ${argument#*:})")
  fi
  packages+=("${argument%:*}")
done
((${#packages[@]})) || exit 0

has_command apt-get || exit_with_instructions "System packages are missing, and this system has no apt-get."
apt_get=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
if [[ $(id -u) != 0 ]]; then
  has_command sudo || exit_with_instructions "System packages are missing, and installing them requires root or sudo."
  apt_get=(sudo "${apt_get[@]}")
fi

echo "Installing system packages with apt-get: ${packages[*]}"
# One unreachable third-party source fails `update`, although the packages may still be installable.
"${apt_get[@]}" update || true
"${apt_get[@]}" install -y --no-install-recommends "${packages[@]}" || exit_with_instructions "apt-get install failed."
for name in "${commands[@]}"; do
  has_command "$name" || exit_with_instructions "apt-get install succeeded, but $name is not on PATH."
done
