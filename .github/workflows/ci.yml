name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # a new torch can break what no commit touched

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint

  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-oldest

  systems:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    continue-on-error: true # until each has passed once
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "torch==2.13.*" --editable ".[dev]"
      - run: python -m pytest -q -n auto --dist worksteal -m "not slow"
      - name: Check the zoo
        if: ${{ !cancelled() }}
        run: subclass-lab check --skip ops

  test:
    name: torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 75
    continue-on-error: ${{ matrix.torch == 'nightly' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.6", requirement: "torch==2.6.*" }
          - { torch: "2.13", requirement: "torch==2.13.*" }
          - { torch: latest, requirement: torch }
          - { torch: nightly, requirement: torch }
    env:
      REQUIREMENT: ${{ matrix.requirement }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the nightly build
        if: matrix.torch == 'nightly'
        env:
          # A repository variable: the index of nightly CPU wheels that PyTorch's site names.
          INDEX: ${{ vars.TORCH_NIGHTLY_INDEX }}
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --pre torch --index-url "${INDEX:?set the variable TORCH_NIGHTLY_INDEX}"
      - run: make test-all TORCH="$REQUIREMENT"
      - name: Check the zoo
        if: ${{ !cancelled() }}
        run: >-
          .venv/bin/subclass-lab check --skip ops
          --markdown "$GITHUB_STEP_SUMMARY" --json zoo.json --html zoo.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: zoo-torch-${{ matrix.torch }}
          path: zoo.*
