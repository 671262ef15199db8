#!/usr/bin/env bash
# How often `bench --baseline` fails against a baseline of its own, and against one that was twice as fast.
# Each try is judged against the try before it. Arguments go to `bench`.
set -u
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
tokenglass bench "$@" -o json > "$folder/0.json"
alarms=0
for try in $(seq 20); do
    tokenglass bench "$@" -o json --baseline "$folder/$((try - 1)).json" > "$folder/$try.json" || alarms=$((alarms + 1))
done
python - "$folder" "$alarms" <<'PYTHON'
import json, sys
from tokenglass.diagnostics.bench.baseline import Earlier, judge

runs = [json.load(open(f"{sys.argv[1]}/{number}.json")) for number in range(21)]
pairs = [(row, before) for old, new in zip(runs, runs[1:]) for before, row in zip(old, new)]
changes = [row["baseline"]["change"] for row, _ in pairs]
caught = sum(bool(judge(row, Earlier(**before | {"avg_ts": 2 * before["avg_ts"]}))["regression"]) for row, before in pairs)
print(f"{sys.argv[2]} false alarms in 20 tries; rows moved by {min(changes):+.0%} to {max(changes):+.0%}")
print(f"{caught} of {len(pairs)} rows regress against a baseline twice as fast")
PYTHON
