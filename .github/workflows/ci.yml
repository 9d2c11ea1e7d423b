name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    strategy:
      fail-fast: false
      matrix:
        # Each job holds at most one copy of torch, whose Linux wheel takes several gigabytes.
        include:
          - {os: ubuntu-latest, python: "3.11", sessions: lint tests-core tests-jax tests-mlx tests-hf package}
          - {os: ubuntu-latest, python: "3.11", sessions: tests-torch}
          - {os: ubuntu-latest, python: "3.11", sessions: tests-mirror}
          - {os: ubuntu-latest, python: "3.11", sessions: tests-lightning}
          - {os: ubuntu-latest, python: "3.11", sessions: tests-rwkv}
          - {os: ubuntu-latest, python: "3.11", sessions: tests-cross}
          - {os: ubuntu-latest, python: "3.11", sessions: types}
          - {os: macos-latest, python: "3.13", sessions: tests-core tests-mlx}
          - {os: macos-latest, python: "3.13", sessions: "doctor -- --backend mlx,jax"}
          # GitHub's Macs are virtual. torch finds MPS there, but cannot allocate on it.
          - {os: macos-latest, python: "3.13", sessions: "doctor -- --backend torch --cpu"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: bash .ci/run -s ${{ matrix.sessions }}
