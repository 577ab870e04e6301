# Save as .github/workflows/nightly.yml. It needs one runner of your own, with the devices within
# reach and tvmdeploy on its PATH. If you have several, add a label that only this one has.
name: Nightly performance

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly-performance

jobs:
  bench:
    runs-on: [self-hosted, linux]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true

      # Outside the workspace, which each checkout cleans. GitHub's cache could evict it.
      # Each branch has its own, so that a trial cannot move the baseline of another.
      - name: Find the history
        run: |
          folder="$HOME/nightly/$GITHUB_REPOSITORY/$GITHUB_REF_NAME"
          mkdir -p "$folder" results
          echo "HISTORY=$folder/history.db" >> "$GITHUB_ENV"

      - name: Measure
        id: bench
        run: |
          status=0
          tvmdeploy bench suite.toml --history "$HISTORY" --label "${GITHUB_SHA::12}" \
            --junit results/junit.xml --markdown results/summary.md || status=$?
          echo "status=$status" >> "$GITHUB_OUTPUT"

      - name: Write the report
        run: |
          if [[ -f results/summary.md ]]; then
            cat results/summary.md >> "$GITHUB_STEP_SUMMARY"
            tvmdeploy report --history "$HISTORY" -o results/report.html
          fi

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: nightly-report
          path: results/

      - name: Judge the night
        env:
          STATUS: ${{ steps.bench.outputs.status }}
        run: |
          case $STATUS in
            0) ;;
            1) echo "::error title=Regression::Something is slower, wrong or over its budget." ;;
            3) echo "::error title=Device trouble::A device needs attention. No regression was seen." ;;
            *) echo "::error title=Broken job::See the log of the step Measure." ;;
          esac
          exit "$STATUS"
