"""Writes churn.csv: invented customers, of whom the new and the unhappy tend to leave."""

import csv
import sys
from pathlib import Path

import numpy as np

_PLANS = {"basic": 1.5, "silver": 0.0, "gold": -1.5}


def main(folder: Path, count: int = 2000) -> None:
    random = np.random.default_rng(0)
    ages, months = random.integers(18, 80, count), random.integers(1, 72, count)
    plans, complaints = random.choice(list(_PLANS), count), random.poisson(1.5, count)
    risk = 1.6 * complaints - months / 9 + (ages < 30) + [_PLANS[plan] for plan in plans]
    churned = np.where(risk + random.logistic(0, 0.5, count) > 0, "yes", "no")
    known_ages = np.where(random.random(count) < 0.03, "", ages.astype(str))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "churn.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(("age", "plan", "months", "complaints", "churned"))
        rows.writerows(zip(known_ages, plans, months, complaints, churned, strict=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
