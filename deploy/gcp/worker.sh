#!/usr/bin/env bash
# A worker's startup script, which root runs at every boot. The Pulumi program sets these three above.
set -euo pipefail
: "${STAGING:?}" "${SECRET:?}" "${VENV:?}"
PATH=$PATH:/snap/bin
temporary_directory=$(mktemp -d)
run=none keep=false

clean_up() {
    set +e
    timeout 60 gcloud storage cp "$temporary_directory/log" "gs://$STAGING/logs/$run/$HOSTNAME.log"
    rm -r "$temporary_directory"
    [[ $keep == true ]] || poweroff
}

run_worker() {
    if [[ ! -x $VENV/bin/pip ]]; then
        dpkg --configure -a || true # an earlier boot may have been cut short
        add-apt-repository -y ppa:deadsnakes/ppa # Ubuntu's own Python is too old
        apt-get -o DPkg::Lock::Timeout=300 install -y python3.15-venv
        python3.15 -m venv "$VENV"
    fi
    gcloud storage cp "gs://$STAGING/$wheel" "$temporary_directory/$wheel"
    "$VENV/bin/pip" install --quiet --no-cache-dir "$temporary_directory/$wheel"
    # The code may have changed under the same version number.
    "$VENV/bin/pip" install --quiet --force-reinstall --no-deps "$temporary_directory/$wheel"
    # Without this, a bad driver would mean training on the CPU at a GPU's price.
    "$VENV/bin/python" -c 'import torch; torch.ones(1, device="cuda").sum().item()'

    invite=$(gcloud secrets versions access latest --secret="$SECRET")
    echo "GRADCHORD_INVITE=$invite" >"$temporary_directory/environment"
    # As a unit it is not root, and a preempted VM sends it SIGTERM while the network is still up.
    systemd-run --unit=gradchord-worker --wait --pipe --collect \
        --property=DynamicUser=yes --property=StateDirectory=gradchord \
        --property=After=network-online.target --property=EnvironmentFile="$temporary_directory/environment" \
        --setenv=HOME=/var/lib/gradchord --setenv=GRADCHORD_HOME=/var/lib/gradchord \
        -- "$VENV/bin/gradchord" join --exit-when-done --allow-code
}

trap clean_up EXIT
command -v gcloud >/dev/null || snap install google-cloud-cli --classic
order=$(gcloud storage cat "gs://$STAGING/order")
read -r run keep wheel <<<"$order"
run_worker 2>&1 | tee "$temporary_directory/log"
