"""False alarms and catches of `gate --baseline`, over seeded trials."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from fixtures.regressions import Trial
from quant_bisect import InputError, gate


def outcome(trial, twin, baseline):
    try:
        result = gate(trial.model, twin, data=trial.feeds, baseline=baseline)
    except InputError:
        return "too few samples"
    return "alarm" if any(check.subject == "baseline" for check in result.failures) else "no alarm"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--samples", type=int, default=32)
    args = parser.parse_args()
    ties, doubled, healthy = Counter(), Counter(), 0
    for seed in range(args.first_seed, args.first_seed + args.trials):
        with tempfile.TemporaryDirectory() as folder:
            trial, baseline = Trial(seed, Path(folder), args.samples), Path(folder, "baseline.json")
            healthy += gate(
                trial.model, trial.twin, data=trial.feeds, save_baseline=baseline
            ).passed
            ties[outcome(trial, trial.reshuffled(), baseline)] += 1
            doubled[outcome(trial, trial.regressed(), baseline)] += 1
    print(f"healthy twins within the default limits: {healthy} of {args.trials}")
    print(f"only rounding ties differ: {dict(ties)}\none scale doubles the error: {dict(doubled)}")


if __name__ == "__main__":
    main()
