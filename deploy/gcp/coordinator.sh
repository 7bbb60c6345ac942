#!/usr/bin/env bash
# The coordinator's side of a run. train.py unpacks it in ~/gradchord-gcp/RUN/ and calls it over SSH.
# The job outlives each connection. User input is passed only in files.
set -euo pipefail
cd "$(dirname "$0")"
run_directory=$PWD
venv=$(dirname "$run_directory")/venv
export GRADCHORD_HOME=$run_directory/home
mkdir -p results
: >>results/coordinator.log

# A host has one lock, which its job holds for as long as it runs.
is_running() { ! flock --nonblock ../lock true; }

stop_job() {
    if is_running; then
        kill "$(<../pid)" || true
        flock --wait 100 ../lock true
    fi
}

case $1 in
start)
    stop_job # of a workflow that died
    [[ -x $venv/bin/pip ]] || python3.15 -m venv "$venv"
    "$venv/bin/pip" install --quiet --no-cache-dir ./*.whl >&2
    # The code may have changed under the same version number.
    "$venv/bin/pip" install --quiet --force-reinstall --no-deps ./*.whl >&2
    { flock 9; setsid bash coordinator.sh job </dev/null >>results/coordinator.log 2>&1 & } 9>../lock
    # By then the job has been checked, so a mistake in it starts no GPU.
    until grep -q "Starting job" results/coordinator.log; do
        is_running || { cat results/coordinator.log >&2; exit 1; }
        sleep 0.2
    done
    "$venv/bin/gradchord" invite gcp --own
    ;;
job)
    read -r host port seconds <settings
    job=$(<job)
    cd source
    timeout --foreground --kill-after=60 "$seconds" "$venv/bin/gradchord" run --public="$host" \
        --port="$port" --local-workers=0 --no-flower --output="$run_directory/results/output" -- "$job" 9>&- &
    echo $! >"$run_directory/../pid"
    status=0
    wait $! || status=$?
    echo "$status" >"$run_directory/status"
    ;;
poll)
    if is_running; then echo running; else cat status || echo lost; fi
    tail -n 1 results/coordinator.log
    ;;
collect)
    [[ -e status ]] || stop_job
    if [[ -d home/postgres ]]; then
        "$venv/bin/gradchord" logs --lines=1000000 >results/job.log || true
    fi
    tar -cf - -C results .
    # An unfinished job keeps its servers' data, for `gradchord run --resume`.
    if grep -qsx 0 status; then rm -rf home source ./*.whl; fi
    ;;
esac
