"""Time each command on a small and a large simulated input, from the shell and from Python, beside
a peer script that does the core of the same job. Times are CPU seconds on one core, on Linux.

    python benchmarks/commands.py [WORD...]

WORDs choose cases by name, such as `predict` or `"train trees"`. From the shell, a command starts
Python and writes its report. From Python, it is a second call, with no `out` where that is allowed.
A peer's time from the shell is its call plus the start-up and the figure of its small run. Each
time is of one run, and all the cases take about 12 minutes.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

SIZES = {  # patients of the cohort, its sites, stays at each site, photographs, rows of features
    "small": (2_000, 4, 200, 24, 1_000),
    "large": (60_000, 12, 3_000, 72, 20_000),
}
TWIN = {"external": "east", "epochs": 2}
MODELS = "../small/models/"  # trained on the small input, by us and by the peers
CASES = {  # the command, its arguments and its options; the peer is the function of the same name
    "simulate": ("simulate", [], {"stays": None}),
    "describe": ("describe", ["export"], {}),
    "inspect": ("inspect", [["north", "south", "east"]], {}),
    "train regression": ("train", ["regression", "cohort.csv"], {}),
    "train trees": ("train", ["trees", ["north", "south"]], {"external": "east"}),
    "train twin": ("train", ["twin", ["north", "south"]], TWIN),
    "train images": ("train", ["images", "photographs"], {}),
    "predict regression": ("predict", [MODELS + "regression", "cohort.csv"], {}),
    "predict trees": ("predict", [MODELS + "trees", "east"], {}),
    "predict twin": ("predict", [MODELS + "twin", "east"], {}),
    "validate": ("validate", ["risks.csv"], {}),
    "crossvalidate trees": ("crossvalidate", ["trees", "cohort.csv"], {}),
    "recalibrate": ("recalibrate", [MODELS + "regression", "site0.csv"], {}),
    "forecast": ("forecast", [MODELS + "twin", "east"], {"steps": 6}),
    "plan": ("plan", [MODELS + "twin", "ward"], {}),
    "explain": ("explain", [MODELS + "trees", "east"], {}),
    "export": ("export", [MODELS + "twin"], {}),
    "prune": ("prune", ["features.npz"], {}),
    "demo": ("demo", [], {}),  # late, so that Numba has compiled its loops
    "study": ("study", ["study.toml"], {}),
    "federate": ("federate", ["trial", ["site0.csv", "site1.csv"]], {"model": "regression"}),
}
OUT = dict.fromkeys(["describe", "inspect"])
OUT |= {"predict": "out.csv", "forecast": "out.csv", "export": "out.onnx"}


def make_inputs(patients, sites, stays, photographs, rows):
    import numpy as np
    import polars as pl

    import secondsite
    from secondsite.datasets.drawn_fundi import CAMERAS, screening_site
    from secondsite.storage.writing import write_files

    rng = np.random.default_rng(2027)
    x, site = rng.normal(size=(patients, 16)), rng.integers(sites, size=patients)
    groups = rng.integers(4, size=(patients, 4))
    risk = 1 / (1 + np.exp(2 - x[:, :6].sum(1) / 3 - x[:, 6] ** 2 / 5 - groups[:, 0] / 5))
    x[:, 8:][rng.random((patients, 8)) < 0.1] = np.nan
    known = {"id": np.arange(patients), "site": np.char.add("site", site.astype(str))}
    known["label"] = 1 * (rng.random(patients) < risk)
    columns = {f"x{at}": (50 + 10 * x[:, at]).round(1) for at in range(16)}
    columns |= {f"group{at}": np.array(list("abcd"))[groups[:, at]] for at in range(4)}
    cohort = pl.DataFrame(known | columns).fill_nan(None)
    cohort.write_csv("cohort.csv")
    pl.DataFrame(known | {"risk": risk}).write_csv("risks.csv")
    for at in (0, 1):
        cohort.drop("site").gather_every(2, at).write_csv(f"site{at}.csv")
    settings = 'sites = ["site0.csv", "site1.csv"]\nseeds = 2\nmodel = "trees"\n'
    Path("study.toml").write_text(settings + 'variants = ["preset", "regression"]')
    for count, kept in ((stays, ["north", "south", "east"]), (stays // 20, ["ward"])):
        made = secondsite.simulate(tempfile.mkdtemp(dir="."), stays=count, seed=2027).sites
        for path, name in zip(made, kept, strict=False):
            path.rename(name)
    Path("export").mkdir()  # a hospital's raw tables
    rows_of_stays = pl.read_csv("north/simulated_stays.csv", infer_schema_length=None)
    labels = rows_of_stays.group_by("id").agg(died=pl.col("label").max()).sort("id")
    labels.write_csv("export/stays.csv")
    events = rows_of_stays.drop("label").unpivot(index=["id", "time"], variable_name="item")
    events.drop_nulls().write_csv("export/events.csv")
    drawn = screening_site(CAMERAS[0], photographs, rng)
    write_files({Path("photographs", name): content for name, content in drawn.items()})
    features, weight = rng.normal(size=(rows, 512)).astype("f4"), rng.normal(size=(1, 512)) / 8
    labels = 1 * (features[:, :256] @ weight[0, :256] > rng.logistic(size=rows))
    np.savez("features.npz", features=features, labels=labels, weight=weight)


class Peers:
    """What a user would otherwise write. Each imports what it needs, so that its start-up counts.

    Only `validate` gives an interval, and a report is a few measures and a calibration plot.
    """

    draws = True

    def report(self, labels, risks):
        from sklearn import calibration, metrics

        for measure in ("roc_auc_score", "average_precision_score", "brier_score_loss"):
            getattr(metrics, measure)(labels, risks)
        if self.draws:
            calibration.CalibrationDisplay.from_predictions(labels, risks).figure_.savefig("p.svg")

    def kept(self, name, model=None):
        path = Path(f"{name}.pickle")
        if model is None:
            return pickle.loads(("../small" / path).read_bytes())
        return path.write_bytes(pickle.dumps(model))

    def cohort(self, path="cohort.csv"):
        import pandas as pd

        rows = pd.read_csv(path, dtype={f"group{at}": "category" for at in range(4)})
        return rows.filter(regex="^(x|group)"), rows["label"], rows.get("site")

    def frame(self, site):
        import polars as pl

        return pl.read_csv(f"{site}/simulated_stays.csv", infer_schema_length=5000)

    def regression(self):
        from sklearn import compose, impute, linear_model, pipeline, preprocessing

        splines = preprocessing.SplineTransformer(3, knots="quantile", include_bias=False)
        numbers = pipeline.make_pipeline(impute.SimpleImputer(), splines)
        terms = compose.make_column_transformer(
            (numbers, slice(16)), (preprocessing.OneHotEncoder(drop="first"), slice(16, 20))
        )
        fit = linear_model.LogisticRegression(solver="newton-cholesky")
        return pipeline.make_pipeline(terms, fit)

    def trees(self, leaves=4, features=0.3):
        from lightgbm import LGBMClassifier

        settings = {"colsample_bytree": features, "max_bin": 31, "verbose": -1, "n_jobs": 1}
        return LGBMClassifier(n_estimators=200, num_leaves=leaves, **settings)

    def summaries(self, *sites):
        import polars as pl

        rows = pl.concat(map(self.frame, sites))
        values = pl.exclude("id", "time", "label")
        vitals = pl.col("HR", "MAP", "Resp", "Temp", "O2Sat", "antibiotic", "fluids")
        parts = [values.forward_fill(), values.diff()]
        for window in (6, 24):
            each = (getattr(vitals, f"rolling_{name}") for name in ("min", "max", "mean", "std"))
            parts += [rolling(window, min_samples=1) for rolling in each]
        table = rows.select(part.over("id").name.suffix(f" {at}") for at, part in enumerate(parts))
        return table.cast(pl.Float32).to_numpy(), rows["label"].to_numpy()

    def batches(self, *sites):
        """Stays of similar length, padded: the label, then the values and whether each is known."""
        import polars as pl
        import torch

        rows, values = pl.concat(map(self.frame, sites)), pl.exclude("id", "time", "label")
        filled = (values.forward_fill().over("id") - values.mean()) / values.std()
        table = rows.select("label", filled.fill_null(0), values.is_not_null().name.suffix("?"))
        lengths = rows["id"].rle().struct["len"].to_list()
        stays = sorted(table.cast(pl.Float32).to_torch().split(lengths), key=len)
        for at in range(0, len(stays), 64):
            yield torch.nn.utils.rnn.pad_sequence(stays[at : at + 64], batch_first=True)

    def inspect(self):
        for site in ("north", "south", "east"):
            self.frame(site).describe()

    def train_regression(self):
        self.kept("regression", self.by_site(self.regression()))

    def by_site(self, model):
        from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

        x, y, site = self.cohort()
        folds = {"groups": site, "cv": LeaveOneGroupOut(), "method": "predict_proba"}
        self.report(y, cross_val_predict(model, x, y, **folds)[:, 1])
        return model.fit(x, y)

    def crossvalidate_trees(self):
        self.by_site(self.trees())

    def train_trees(self):
        self.kept("trees", model := self.trees(12, 0.15).fit(*self.summaries("north", "south")))
        x, y = self.summaries("east")
        self.report(y, model.predict_proba(x)[:, 1])

    def train_twin(self):
        import torch
        from torch.nn import functional as f

        gru, head = network = torch.nn.ModuleList([torch.nn.GRU(22, 128), torch.nn.Linear(128, 23)])
        gru.batch_first, optimiser = True, torch.optim.AdamW(network.parameters())
        for batch in 2 * list(self.batches("north", "south")):
            out = head(gru(batch[..., 1:])[0])
            loss = f.gaussian_nll_loss(
                out[:, :-1, 1:12], batch[:, 1:, 1:12], out[:, :-1, 12:].exp()
            )
            optimiser.zero_grad()
            (loss + f.binary_cross_entropy_with_logits(out[..., 0], batch[..., 0])).backward()
            optimiser.step()
        self.kept("twin", network.requires_grad_(False))
        self.report(*self.twin_risks(*network).T)

    def twin_risks(self, gru, head):
        import torch

        pairs = [(x[..., 0], head(gru(x[..., 1:])[0])[..., 0]) for x in self.batches("east")]
        return torch.cat([torch.stack((y, z.sigmoid()), 2).flatten(0, 1) for y, z in pairs]).numpy()

    def train_images(self):
        import pandas as pd
        import timm
        import torch
        from PIL import Image
        from sklearn.linear_model import LogisticRegression
        from torchvision.transforms.functional import to_tensor

        vit = timm.create_model("vit_small_patch14_dinov2", img_size=336, depth=9).eval()
        paths = sorted(Path("photographs").rglob("*.jpg"))
        images = (to_tensor(Image.open(path).resize((336, 336))) for path in paths)
        with torch.inference_mode():
            x = torch.cat([vit.forward_features(image[None]).mean(1) for image in images]).numpy()
        y = pd.read_csv("photographs/labels.csv")["label"]
        self.report(y, LogisticRegression().fit(x, y).predict_proba(x)[:, 1])

    def written(self, table):
        import polars as pl

        pl.DataFrame(table).write_csv("p.csv")

    def predict_regression(self):
        self.written(self.kept("regression").predict_proba(self.cohort()[0])[:, 1])

    def predict_trees(self):
        self.written(self.kept("trees").predict_proba(self.summaries("east")[0])[:, 1])

    def predict_twin(self):
        self.written(self.twin_risks(*self.kept("twin")))

    def validate(self):
        import pandas as pd
        from scipy.stats import bootstrap
        from sklearn.metrics import roc_auc_score

        rows = pd.read_csv("risks.csv")
        pair, how = (rows["label"], rows["risk"]), {"method": "percentile", "batch": 10}
        bootstrap(pair, roc_auc_score, n_resamples=1000, paired=True, **how)
        self.report(*pair)

    def recalibrate(self):
        import statsmodels.api as sm

        x, y, _ = self.cohort("site0.csv")
        logits = sm.add_constant(self.kept("regression").decision_function(x))
        self.report(y, sm.Logit(y, logits).fit(disp=0).predict(logits))

    def forecast(self):
        import torch

        (gru, head), found = self.kept("twin"), []
        for batch in self.batches("east"):
            state = gru(batch[..., 1:])[1].repeat_interleave(100, 1)
            for _ in range(6):
                out = head(state[0])
                drawn = out[:, 1:12] + (out[:, 12:] / 2).exp() * torch.randn(len(out), 11)
                state = gru(torch.cat([drawn, torch.ones_like(drawn)], 1)[:, None], state)[1]
                bounds = drawn.view(-1, 100, 11).quantile(torch.tensor([0.05, 0.5, 0.95]), 1)
                found.append(bounds.flatten(1).T)
        self.written(torch.cat(found).numpy())

    def explain(self):
        """Shapley values of at most 10,000 rows."""
        x = self.summaries("east")[0]
        abs(self.kept("trees").predict(x[:: 1 + len(x) // 10_000], pred_contrib=True)).mean(0)

    def export(self):
        import torch

        torch.onnx.export(self.kept("twin")[0].eval(), (torch.zeros(1, 1, 22),), "p.onnx")

    def prune(self):
        import numpy as np
        from sklearn.linear_model import LogisticRegression

        x, y = (np.load("features.npz")[name] for name in ("features", "labels"))
        model = LogisticRegression(C=0.01, l1_ratio=1, solver="liblinear").fit(x, y)
        self.report(y, model.predict_proba(x)[:, 1])

    def study(self):
        from sklearn.model_selection import ShuffleSplit, cross_val_score

        x, y, _ = self.cohort()
        for model in (self.regression(), self.trees()):
            cross_val_score(model, x, y, cv=ShuffleSplit(2, train_size=0.7), scoring="roc_auc")

    def federate(self):
        x, y, _ = self.cohort()
        self.report(y, self.regression().fit(x, y).predict_proba(x)[:, 1])


def time_peer(name):
    """In a new process, print the CPU time up to the end of a first run, and of two more runs."""
    peers, times = Peers(), [0.0]
    for size in ("small", *SIZES):
        with chdir(size):
            getattr(peers, name)()
        peers.draws = False
        times.append(time.process_time())
    first, small, large = (times[at + 1] - times[at] for at in range(3))
    print(json.dumps({"small": (first, small), "large": (first - small + large, large)}))


def cpu(process="self"):
    """The CPU seconds so far of a process and all its descendants, ended or not."""
    with suppress(OSError):
        folder = Path(f"/proc/{process}")
        ticks = sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:15]))
        children = " ".join(path.read_text() for path in folder.glob("task/*/children")).split()
        return ticks / os.sysconf("SC_CLK_TCK") + sum(map(cpu, children))
    return 0


def fresh(name, size):
    """Empty the cache and the results, and return the case's command, arguments and options."""
    command, arguments, options = CASES[name]
    shutil.rmtree("results", ignore_errors=True)
    Path("results").mkdir()
    os.environ["SECONDSITE_CACHE"] = str(Path("results/cache").resolve())
    options = {key: value or SIZES[size][2] for key, value in options.items()}
    out = OUT.get(command, "out")
    return command, arguments, options | ({"out": f"results/{out}"} if out else {})


def words_of(name, size):
    command, arguments, options = fresh(name, size)
    words = [word for given in arguments for word in ([given] if type(given) is str else given)]
    if command == "simulate":
        words.append(options.pop("out"))
    return [command, *words, *(f"--{key}={value}" for key, value in options.items())]


def from_shell(name, size):
    """The CPU seconds, and the peak memory of the largest process in GB."""
    # A process starts with its parent's peak, so a small one in between measures it.
    between = "import os, subprocess as s, sys; p = s.Popen(sys.argv[1:], stdout=-3); "
    between += "_, e, u = os.wait4(p.pid, 0); print(u[0] + u[1], u[2] / 976e3); sys.exit(e > 0)"
    printed = run("-c", between, sys.executable, "-m", "secondsite", *words_of(name, size))
    return tuple(map(float, printed.split()))


def from_python(name, size):
    import secondsite

    command, arguments, options = fresh(name, size)
    if command not in ("simulate", "export"):
        options.pop("out", None)
    start = cpu()
    getattr(secondsite, command)(*arguments, **options)
    return cpu() - start


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return sys.exit(done.stderr) if done.returncode else done.stdout.splitlines()[-1]


def prepare(names):
    for size, counts in SIZES.items():
        Path(size).mkdir()
        with chdir(size):
            make_inputs(*counts)
    with chdir("small"):
        Path("models").mkdir()
        for kind in ("regression", "trees", "twin"):
            if any(MODELS + kind in CASES[name][1] for name in names):
                from_shell(f"train {kind}", "small")
                Path("results/out").rename(MODELS + kind)
                getattr(Peers(), f"train_{kind}")()


def compare(name):
    peer, theirs = name.replace(" ", "_"), dict.fromkeys(SIZES, (0, 0))
    if hasattr(Peers, peer):
        theirs = json.loads(run(__file__, "--peer", peer))
    for size in ["small"] if name in ("demo", "export") else SIZES:
        with chdir(size):
            python = 0
            if name not in ("demo", "federate"):
                for _ in range(1 + (size == "small")):  # the first fills Numba's cache
                    python = from_python(name, size)
            shell, memory = from_shell(name, size)
        cells = [
            f"{ours:.2f} s" + (f", {ours / other:.2f}× {other:.2f} s" if other else "")
            for ours, other in zip((shell, python), theirs[size], strict=True)
            if ours
        ]
        print(name, size, f"{memory:.2f} GB", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # so that no thread's waiting counts
    if sys.argv[1:2] == ["--peer"]:
        sys.exit(time_peer(sys.argv[2]))
    import logging

    logging.disable()
    chosen = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare(chosen)
        print("case | input | memory | from the shell | from Python")
        for name in chosen:
            compare(name)
