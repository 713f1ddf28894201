"""Break a copy of the source in one place at a time. Each break must fail a test."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FISHER, PENALTY = "training/test_fisher.py training/test_loop.py", "training/test_confidence.py"
MEASURES, GRID = "metrics/test_measures.py", "sites/test_grid.py"
SPLIT = "sites/test_splits.py sites/test_site.py learners/test_schedule.py"

# By the tests that run: the file, a text that it holds once, and what replaces that.
BREAKS = {
    FISHER: [
        ("training/fisher.py", "stream.choice([-1, 1],", "stream.choice([1, 1],"),
        ("training/fisher.py", "addcmul_(gradient, gradient)", "add_(gradient.abs())"),
        ("training/fisher.py", "theta) / samples)", "theta))"),
        ("training/fisher.py", "in self.terms) / 2", "in self.terms)"),
        ("training/fisher.py", "{name: decay * old", "{name: 0 * old"),
        ("training/fit.py", "self.recipe.fisher * self.anchor.penalty()", "self.anchor.penalty()"),
    ],
    f"{PENALTY} training/test_loop.py": [
        ("training/objective.py", "wrong = p > p_y", "wrong = p >= p_y"),
        ("training/objective.py", "((p - p_y) * wrong)", "(p * wrong)"),
        ("training/objective.py", "mistaken * p_y.squeeze(-1)", "p_y.squeeze(-1)"),
        ("training/fit.py", "loss + self.recipe.cmp *", "loss - self.recipe.cmp *"),
    ],
    f"{MEASURES} pruning/test_greedy.py": [
        ("metrics/discrimination.py", "0.5 * tied[lane]", "0.0 * tied[lane]"),
        ("metrics/discrimination.py", 'other_scores, levels, "right"',
         'other_scores, levels, "left"'),
        ("pruning/search.py", "1 :].argmax()", '1 :].argsort(kind="stable")[-1]'),
        ("pruning/criterion.py", ".round(DECIMALS)", ".round(2)"),
    ],
    SPLIT: [
        ("sites/site.py", "split(self.data.patients,", "split(self.data.ids,"),
        ("sites/splits.py", "{seed}:{patient}", "0:{patient}"),
        ("sites/splits.py", "pairs.is_duplicated()", "pairs.is_null()"),
        ("learners/fit.py", "fragment(whole.train.patients,", "fragment(whole.train.ids,"),
    ],
    GRID: [
        ("sites/records/grid.py", "np.ceil(hour / self.step - SLACK)",
         "np.floor(hour / self.step + SLACK)"),
        ("sites/records/grid.py", "last = hours == latest", "last = hours <= latest"),
        ("sites/records/grid.py", "fmax.at(column, cells", "fmin.at(column, cells"),
    ],
    MEASURES: [
        ("metrics/measures.py", "patient[rows],\n", "patient[rows][::-1],\n"),
        ("metrics/bootstrap.py", "(u(first + lane) << u(40))", "(u(lane) << u(40))"),
        ("metrics/bootstrap.py", "LEVEL = 0.95", "LEVEL = 0.9"),
        ("metrics/bootstrap.py", "for _ in range(patients):", "for _ in range(2 * patients):"),
    ],
}  # fmt: skip


def first_failure(copy, tests):
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider"]
    command += [f"tests/{name}" for name in tests.split()]
    environment = os.environ | {"PYTHONPATH": str(copy), "SECONDSITE_DATA": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stdout)
    return next(iter(re.findall(r"^FAILED (\S+)", done.stdout, re.MULTILINE)), None)


survivors = 0
with tempfile.TemporaryDirectory() as folder:
    copy = shutil.copytree(ROOT / "src", Path(folder, "src"))
    for tests, breaks in BREAKS.items():
        if failure := first_failure(copy, tests):
            sys.exit(f"{failure} fails with no break")
        for name, old, new in breaks:
            whole = (path := copy / "secondsite" / name).read_text("utf-8")
            if whole.count(old) != 1:
                sys.exit(f"{name} holds {old!r} {whole.count(old)} times")
            path.write_text(whole.replace(old, new), "utf-8")
            failure = first_failure(copy, tests)
            path.write_text(whole, "utf-8")
            survivors += failure is None
            print(f"{name}, {new.strip()!r}: {failure or 'NO TEST FAILS'}", flush=True)
print(f"{survivors} of {sum(map(len, BREAKS.values()))} breaks fail no test")
sys.exit(bool(survivors))
