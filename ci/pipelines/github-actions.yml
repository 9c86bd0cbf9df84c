# Copy to .github/workflows/nightly.yml. It needs self-hosted runners labelled gpus-1, gpus-2 and gpus-4.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# One night at a time, so that each starts from the archive that the last one left.
concurrency: kvproof-nightly

jobs:
  matrix:
    strategy:
      fail-fast: false
      matrix:
        gpus: [1, 2, 4]
    runs-on: [self-hosted, "gpus-${{ matrix.gpus }}"]
    timeout-minutes: 120
    env:
      GPUS: ${{ matrix.gpus }}
      KVPROOF_EXTRAS: nightly,gpu
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: ci/nightly --name "gpus-$GPUS" --require-gpus "$GPUS" --out "kvproof-reports/gpus-$GPUS"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: reports-gpus-${{ matrix.gpus }}
          path: kvproof-reports
          overwrite: true

  collect:
    needs: matrix
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v7
        with:
          pattern: reports-*
          path: kvproof-reports
          merge-multiple: true
      # A cache entry never changes, so each night saves a new one, and restores the latest by its prefix.
      - uses: actions/cache/restore@v5
        with:
          path: kvproof-archive
          key: kvproof-archive-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kvproof-archive-
      - run: ci/collect kvproof-reports kvproof-archive kvproof-site gpus-1 gpus-2 gpus-4
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: kvproof-archive
          key: kvproof-archive-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        run: cat kvproof-site/latest/*/summary.md >>"$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: dashboard
          path: kvproof-site
          overwrite: true
          retention-days: 7
