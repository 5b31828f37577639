name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      # The tests install PostgreSQL 15 to 19 and MinIO with it.
      - uses: mamba-org/setup-micromamba@v2
      # Formatting, clippy and `cargo xtask test`.
      - run: .ci/run
