# The README's two commands, on each system and architecture.
name: README

on: [push, pull_request]

permissions:
  contents: read

jobs:
  commands:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      ACTIVATE: ${{ startsWith(matrix.os, 'windows') && '.venv/Scripts/activate' || '.venv/bin/activate' }}
      HF_HUB_DISABLE_TELEMETRY: "1"
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install and benchmark
        run: python3 -m venv .venv && . "$ACTIVATE" && pip install '.[onnx]' && cpudispatch bench resnet50
      - name: Test
        run: . "$ACTIVATE" && pip install -e '.[dev]' && pytest -n 2
