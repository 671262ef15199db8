#!/usr/bin/env bash
# How often `bench --baseline` fails against a baseline of its own, and against one that was twice as fast.
# Each try is judged against the try before it. Arguments go to `bench`.
set -u
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
double='import json, sys; json.dump([r | {"avg_ts": 2 * r["avg_ts"]} for r in json.load(sys.stdin)], sys.stdout)'
tokenglass bench "$@" -o json > "$folder/0.json"
alarms=0 caught=0
for try in $(seq 20); do
    before="$folder/$((try - 1)).json"
    tokenglass bench "$@" -o json --baseline "$before" > "$folder/$try.json"
    alarms=$((alarms + ($? == 1)))
    ((try % 5)) && continue # these are slow, since a slow row is measured again for 30 s
    python -c "$double" < "$before" > "$folder/fast"
    tokenglass bench "$@" --baseline "$folder/fast" > /dev/null
    caught=$((caught + ($? == 1)))
done
echo "Of 20 tries, $alarms failed against their own baseline; of 4, $caught failed against one twice as fast."
python - "$folder"/{1..20}.json <<'PYTHON'
import json, sys
changes = [row["baseline"]["change"] for path in sys.argv[1:] for row in json.load(open(path))]
print(f"Against their own, rows moved by {min(changes):+.0%} to {max(changes):+.0%}.")
PYTHON
