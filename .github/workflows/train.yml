name: Train on GCP

on:
  workflow_dispatch:
    inputs:
      stack:
        description: 1, 3, 7 or 15 GPU workers
        type: choice
        options: [tiny, small, large, huge]
        default: tiny
      keep_vm_alive:
        description: Leave the VMs running afterwards, until the stack's limit of hours
        type: boolean
        default: false
      training_config:
        description: A preset, a job file in the repository, or a job in JSON
        type: string
        default: fashion-gan

concurrency:
  group: training
  queue: max # by default only one run waits, and a newer one cancels it

permissions:
  contents: read
  id-token: write

jobs:
  train:
    runs-on: ubuntu-24.04
    environment: training
    timeout-minutes: 360
    env:
      GOOGLE_CLOUD_PROJECT: ${{ vars.GCP_PROJECT }}
      PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
      COORDINATOR_KNOWN_HOSTS: ${{ vars.COORDINATOR_KNOWN_HOSTS }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: pip install -r deploy/gcp/requirements.txt
      - uses: pulumi/actions@v7 # with no command, it only installs Pulumi
      - uses: google-github-actions/auth@v3
        with:
          project_id: ${{ vars.GCP_PROJECT }}
          workload_identity_provider: ${{ vars.GCP_IDENTITY_PROVIDER }}
          service_account: ${{ vars.GCP_SERVICE_ACCOUNT }}
      - uses: google-github-actions/setup-gcloud@v3
      - name: Train
        timeout-minutes: 340 # leaves time for the next step
        env:
          STACK: ${{ inputs.stack }}
          KEEP_VM_ALIVE: ${{ inputs.keep_vm_alive }}
          TRAINING_CONFIG: ${{ inputs.training_config }}
          COORDINATOR_SSH_KEY: ${{ secrets.COORDINATOR_SSH_KEY }}
        run: exec python deploy/gcp/train.py run
      - name: Collect the results and stop the VMs, if training was cut short
        if: always()
        env:
          COORDINATOR_SSH_KEY: ${{ secrets.COORDINATOR_SSH_KEY }}
        run: python deploy/gcp/train.py finish
