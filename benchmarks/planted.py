"""How often `diagnose` names the planted cause and place, and leaves healthy twins alone."""

import argparse
import tempfile
from pathlib import Path

from fixtures.faults import PLANTERS, mistake, plant
from quant_bisect import diagnose


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10, help="for each cause")
    parser.add_argument("--causes", nargs="*", default=list(PLANTERS))
    args = parser.parse_args()
    total = wrong = alarms = 0
    for cause in args.causes:
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            with tempfile.TemporaryDirectory() as folder:
                planted = plant(cause, seed, Path(folder))
                broken = diagnose(planted.model, planted.broken, data=planted.feeds)
                healthy = diagnose(planted.healthy_model, planted.healthy, data=planted.feeds)
            total += 1
            if error := mistake(cause, planted, broken.findings):
                wrong += 1
                print(f"{cause}, seed {seed}, loss {broken.before.loss:.3f}: {error}")
            if healthy.findings:
                alarms += 1
                causes = [str(finding.cause) for finding in healthy.findings]
                print(
                    f"{cause}, seed {seed}, healthy twin, loss {healthy.before.loss:.3f}: {causes}"
                )
    print(f"{total - wrong} of {total} right; {alarms} of {total} healthy twins raised a finding")


if __name__ == "__main__":
    main()
