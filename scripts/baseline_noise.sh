#!/usr/bin/env bash
# Counts how often `bench --baseline` fails against a baseline of its own, and against one that was twice as fast.
# Each try is judged against the try before it. Arguments go to `bench`.
set -u

TRIES=20
# A try against the faster baseline takes long, since a slow row is measured again for 30 s. So only some tries make one.
TRIES_PER_FAST_BASELINE=5
REGRESSION_STATUS=1

# Copies the rows of a benchmark from stdin to stdout, at twice their speed.
double_speeds() {
    python -c '
import json
import sys

rows = json.load(sys.stdin)
for row in rows:
    row["avg_ts"] *= 2
json.dump(rows, sys.stdout)
'
}

# Prints the least and the greatest change from the baseline in these files.
print_changes() {
    python - "$@" <<'PYTHON'
import json
import sys

changes = []
for path in sys.argv[1:]:
    with open(path) as file:
        changes += [row["baseline"]["change"] for row in json.load(file)]
print(f"Against their own, rows moved by {min(changes):+.0%} to {max(changes):+.0%}.")
PYTHON
}

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

false_alarms=0
caught=0
results=()
tokenglass bench "$@" -o json > "$folder/0.json"
for try in $(seq $TRIES); do
    baseline="$folder/$((try - 1)).json"
    result="$folder/$try.json"
    results+=("$result")
    tokenglass bench "$@" -o json --baseline "$baseline" > "$result"
    if (($? == REGRESSION_STATUS)); then
        false_alarms=$((false_alarms + 1))
    fi

    if ((try % TRIES_PER_FAST_BASELINE == 0)); then
        double_speeds < "$baseline" > "$folder/fast"
        tokenglass bench "$@" --baseline "$folder/fast" > /dev/null
        if (($? == REGRESSION_STATUS)); then
            caught=$((caught + 1))
        fi
    fi
done

fast_tries=$((TRIES / TRIES_PER_FAST_BASELINE))
echo "Of $TRIES tries, $false_alarms failed against their own baseline;" \
    "of $fast_tries, $caught failed against one twice as fast."
print_changes "${results[@]}"
