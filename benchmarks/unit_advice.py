"""Count false advice to convert a unit, and true changes of unit that are noticed.

Each trial compares a variable between two samples of real patients, who are drawn from different
hospitals, or from those with the outcome and those without it.
"""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

import secondsite
from secondsite.sites.records.units import CONVERSIONS, centre_and_spread, likely_conversion

DATA = Path(os.environ["SECONDSITE_DATA"])
SIZES, TRIALS = (10, 20, 50, 200), 200
FAHRENHEIT, PERCENT, GRAMS, KPA = ("C", "F"), ("percent", "fraction"), ("g/dL", "g/L"), "kPa"
UNNAMED = {"Temp": FAHRENHEIT, "O2Sat": PERCENT, "Hct": PERCENT, "Hgb": GRAMS, "albumin": GRAMS}
UNNAMED |= {"PaCO2": ("mmHg", KPA)}


def groups() -> dict[str, list[pl.DataFrame]]:
    """Return the groups of patients in each data set, with a row for each patient."""
    visits = pl.read_csv(DATA / "visits/pbcseq.csv", null_values="NA").group_by("id").last()
    labs = visits.select("status", "bili", "chol", "albumin", "alk.phos", "ast", "platelet")
    ist = pl.read_csv(DATA / "cohorts/ist.csv.gz", encoding="utf8-lossy", infer_schema_length=None)
    opt = pl.read_csv(DATA / "trials/opt.csv", null_values=["NA", "."], infer_schema_length=None)
    (stays,) = secondsite.inspect(DATA / "physionet2019/A.zip").sites.values()
    icu = stays.characteristics([stays]).with_columns(septic=stays.unit_labels()[:, 0])
    return {
        "pbcseq": labs.sort(labs.columns).partition_by("status", include_key=False),
        "IST": ist.select("HOSPNUM", "AGE", "RSBP", "RDELAY", "ONDRUG", "TD").partition_by(
            "HOSPNUM", include_key=False
        ),
        "OPT": opt.drop("PID").partition_by("Clinic", include_key=False),
        "PhysioNet A": icu.partition_by("septic", "Unit1", include_key=False),
    }


def other_unit(name: str):
    """Return a usual change of a variable's unit. Those with a dot in their names have none."""
    named = (c for c in CONVERSIONS if c.variables and c.suits(name) and c.old == "mg/dL")
    listed = (c for c in CONVERSIONS if (c.old, c.new) == UNNAMED.get(name))
    return next(listed, None) or (None if "." in name else next(named, None))


def main() -> None:
    rng = np.random.default_rng(0)
    for title, parts in groups().items():
        for size in SIZES:
            counts, wrong = Counter(), Counter()
            for name in (c.name for c in parts[0] if c.dtype.is_numeric()):
                columns = [part[name].drop_nulls().cast(float).to_numpy() for part in parts]
                columns = [column for column in columns if len(column) >= size]
                for _ in range(TRIALS if len(columns) > 1 else 0):
                    pair = rng.choice(len(columns), 2, replace=False)
                    here, there = (rng.choice(columns[at], size, replace=False) for at in pair)
                    reference = centre_and_spread(there)
                    wrong[name] += likely_conversion(name, here, reference) is not None
                    counts["same"] += 1
                    if change := other_unit(name):
                        found = likely_conversion(name, change(here), reference)
                        counts["changed"] += 1
                        counts["found"] += bool(found and np.isclose(found(change(50)), 50))
            print(
                f"{title}, {size} patients: false advice in {wrong.total()} of {counts['same']}, "
                f"right advice in {counts['found']} of {counts['changed']}; {dict(+wrong)}"
            )


if __name__ == "__main__":
    main()
