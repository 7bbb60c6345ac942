#!/usr/bin/env bash
# Installs gradchord on a Raspberry Pi. It is safe to run again.
set -euo pipefail

print_usage() {
  cat <<'EOF'
Usage: sudo setup.sh [OPTION]... [--coordinator [FLAG OF `gradchord up`]...]

  --invite-file FILE   Join with the invite in FILE. Without one, ask on the local network.
  --source SOURCE      A checkout, a wheel or a git+ URL. By default, the checkout that holds this script.
  --update-from URL    Follow the coordinator's version, with the tags of this git+ URL.
  --python PROGRAM     Python 3.15 or later, outside /home and /root. By default, python3.
  --allow-code         Let the coordinator run its own Python here.
  --root DIRECTORY     Install under DIRECTORY, and start nothing.
  --coordinator        Install the coordinator, not a worker. What follows goes to `gradchord up`.
EOF
}

exit_with_error() {
  echo "Error: $*" >&2
  exit 2
}

script_directory=$(dirname "$(realpath "$0")")
source=$script_directory/../.. role=worker python=python3 root='' invite_file='' update_from='' allow_code=0 up_flags=''
while (($#)); do
  case $1 in
    --invite-file | --source | --update-from | --python | --root) [[ -n ${2:-} ]] || exit_with_error "$1 needs a value." ;;&
    --invite-file) invite_file=$2 && shift ;;
    --source) source=$2 && shift ;;
    --update-from) update_from=$2 && shift ;;
    --root) root=$(realpath -m "$2") && shift ;;
    --python) python=$2 && shift ;;
    --allow-code) allow_code=1 ;;
    --coordinator) role=coordinator up_flags=${*:2} && break ;;
    -h | --help) print_usage && exit ;;
    *) print_usage >&2 && exit_with_error "unknown option. An invite goes in a file, for --invite-file." ;;
  esac
  shift
done

# pip would look a bare name up in its index, where gradchord is not published.
if [[ $source != git+* ]]; then
  [[ -f $source/pyproject.toml || ($source == *.whl && -f $source) ]] ||
    exit_with_error "$source is not a checkout, a wheel or a git+ URL. Name one with --source."
  source=$(realpath "$source")
fi
# These end up in systemd's files, where quotes and spaces have meanings.
[[ -z $update_from || $update_from =~ ^git\+(https|file)://[A-Za-z0-9_.:/~%-]+$ ]] ||
  exit_with_error "--update-from takes git+https://HOST/PATH or git+file:///PATH, with no password and no tag."
[[ $up_flags =~ ^[A-Za-z0-9_.:=\ -]*$ ]] || exit_with_error "the flags after --coordinator may contain only letters, digits, spaces and _.:=-"
[[ $root =~ ^[A-Za-z0-9_./-]*$ ]] || exit_with_error "--root may contain only letters, digits and _./-"
[[ $role == worker || "$invite_file$update_from$allow_code" == 0 ]] ||
  exit_with_error "--invite-file, --update-from and --allow-code are for a worker."
[[ -n $root || $EUID == 0 ]] || exit_with_error "run this with sudo."
[[ $(getconf LONG_BIT) == 64 ]] || exit_with_error "PyTorch needs a 64-bit system. Install Raspberry Pi OS (64-bit)."
"$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null ||
  exit_with_error "this needs Python 3.15 or later, with venv. If the system's is older, name another with --python."
[[ $source != git+* && -z $update_from ]] || command -v git >/dev/null ||
  exit_with_error "this needs git: apt install git"

venv=$root/opt/gradchord settings=$root/etc/gradchord units=$root/etc/systemd/system
invite=$(sed -n 's/^GRADCHORD_INVITE=//p' "$settings/worker.env" 2>/dev/null || true)
if [[ -n $invite_file ]]; then
  invite=$(tr -d '[:space:]' <"$invite_file")
  [[ $invite =~ ^gradchord(\+lan)?://[0-9a-f]{32}@[][A-Za-z0-9_.:-]+/[0-9a-f]{64}$ ]] ||
    exit_with_error "$invite_file must contain exactly one invite."
fi

umask 022
"$venv/bin/python" -c 'import pip' 2>/dev/null || "$python" -m venv "$venv"
# The usual PyTorch brings gigabytes of CUDA, on Arm too. pip ranks a +cpu build above it, now and in updates.
cat >"$venv/pip.conf" <<'EOF'
[global]
extra-index-url = https://download.pytorch.org/whl/cpu
no-cache-dir = true
disable-pip-version-check = true
EOF
"$venv/bin/python" -m pip install --index-url https://download.pytorch.org/whl/cpu 'torch>=2.16,<2.17' 'torchvision>=0.29,<0.30'
if [[ -d $source ]]; then
  # In the checkout, setuptools would leave files owned by root, and package stale ones from an earlier build.
  build_directory=$(mktemp -d)
  trap 'rm -rf "$build_directory"' EXIT
  printf '[build]\nbuild_base=%s/build\n[egg_info]\negg_base=%s\n' "$build_directory" "$build_directory" \
    >"$build_directory/setup.cfg"
  DIST_EXTRA_CONFIG=$build_directory/setup.cfg \
    "$venv/bin/python" -m pip wheel --no-deps --wheel-dir "$build_directory" "$source"
  source=$(echo "$build_directory"/*.whl)
fi
"$venv/bin/python" -m pip install --upgrade "$source"
# The code may have changed under the same version number.
[[ $source != *.whl ]] || "$venv/bin/python" -m pip install --force-reinstall --no-deps "$source"
install -m 644 "$script_directory/update.py" "$venv/update.py"

install -d "$settings" "$units" "$root/usr/local/bin"
ln -sf "$venv/bin/gradchord" "$root/usr/local/bin/gradchord"

write_settings() {
  install -m 600 /dev/null "$settings/$role.env"
  printf '%s\n' "$@" >"$settings/$role.env"
}

add_unit() {
  sed -E "s#/(opt|etc|var/lib)/gradchord#$root&#g" "$script_directory/$1" >"$units/$1"
}

run_systemctl() {
  [[ -n $root ]] || systemctl "$@"
}

add_unit "gradchord-$role.service"
if [[ $role == coordinator ]]; then
  write_settings "UP_FLAGS=$up_flags"
  [[ -n $root ]] || id gradchord &>/dev/null ||
    useradd --system --user-group --home-dir /var/lib/gradchord --shell /bin/sh gradchord
else
  write_settings "GRADCHORD_INVITE=$invite" "GRADCHORD_ALLOW_CODE=$allow_code" "UPDATE_FROM=$update_from"
  if [[ -n $update_from ]]; then
    add_unit gradchord-update.service
    add_unit gradchord-update.timer
    run_systemctl enable --now gradchord-update.timer
  elif [[ -e $units/gradchord-update.timer ]]; then
    run_systemctl disable --now gradchord-update.timer
    rm -f "$units"/gradchord-update.{service,timer}
  fi
fi
run_systemctl daemon-reload
run_systemctl enable "gradchord-$role.service"
run_systemctl restart "gradchord-$role.service"

echo "Installed. To watch it: journalctl -fu gradchord-$role"
[[ $role == coordinator || -n $invite ]] ||
  echo "If this machine is not a member yet, that shows a code for \`gradchord approve\` on the coordinator."
