# The README's two commands on each system and architecture, and the tests with the lowest versions that we declare.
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
        run: . "$ACTIVATE" && pip install -e '.[dev]' torch && pytest -n 2

  lowest-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      HF_HUB_DISABLE_TELEMETRY: "1"
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the lowest version of each dependency, and test tools that accept them
        run: |
          pip install uv
          uv venv
          uv pip compile pyproject.toml --extra onnx --extra bfloat16 --no-deps --resolution lowest -o lowest.txt
          uv pip install --constraint lowest.txt -e '.[test]'
      - name: Test
        # The conformance cases come with onnx, and our list of known failures is for its newest release.
        run: . .venv/bin/activate && pytest -n 2 --ignore tests/onnx/test_onnx_suite.py
