name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # The weekly run finds what the next releases of our dependencies will break.
      TARGET: ${{ github.event_name == 'schedule' && 'test-prereleases' || 'test' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install the programs that some tests need
        run: sudo apt-get update && sudo apt-get install -y nginx-light libarchive-tools iproute2 ffmpeg
      - run: make "$TARGET"

  new-chains:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # Other runs repeat the same few examples. To see a failure again, set these two as the log shows them.
      CHAIN_SEED: ${{ github.run_id }}
      CHAIN_EXAMPLES: 1000
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make .venv/with-dev
      - run: .venv/bin/python -m pytest --timeout=1800 tests/pipeline/test_random_chains.py tests/checkpoint/test_random_changes.py
