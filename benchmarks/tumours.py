"""Counterfactual tumour volumes on simulated patients: the twin, a plain GRU and the last value.

tumours.py SEED...   gives 100 · RMSE / 1150 at 1 and 6 steps, for γ = 0, 2 and 4. A patient dies
at a volume of 1150, and γ is the strength of the confounding.

The published code and formulas differ in two ways. In the code, test patients are treated without
regard to the tumour's size, which is `blind` here; the formulas' test patients are scored too. In
the formulas, training patients can be treated from their first day, and so can ours. In the code
they cannot, which may favour us.
"""

import logging
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import polars as pl
import torch
from tumour_growth import DAYS, DEATH, questions, treat

import secondsite
from secondsite.forecasting.forecast import ForecastRequest, forecast_stays
from secondsite.learners.registry import load
from secondsite.parallel import thread_count
from secondsite.training.devices import choose_device

TREATMENTS, PATHS, EPOCHS = ["chemotherapy", "radiotherapy"], 2, 40
TEST_PATIENTS = 2500
DEVICE = choose_device(prefers_mps=False)


def site(table):
    return secondsite.describe_site(table, treatments=TREATMENTS, simulated=True)


def twin_forecaster(train, tune, seed):
    tables = [
        courses.table().with_columns(id=pl.format(f"{part}{{}}", "id"), split=pl.lit(part))
        for part, courses in (("train", train), ("tune", tune))
    ]
    with tempfile.TemporaryDirectory() as out:
        run = secondsite.train_twin(
            site(pl.concat(tables)), out, seed=seed, epochs=EPOCHS, resamples=0
        )
        twin = load(run.model, str(DEVICE))

    def forecaster(courses):
        stays = twin.reader(())(site(courses.table().with_columns(pl.col("id") + 10**6)))[0].data
        rows = np.flatnonzero(stays.steps_after(np.arange(len(stays.time))))

        def forecast(plan):
            chunks = forecast_stays(twin, stays, rows, ForecastRequest(plan, None, PATHS, seed))
            return pl.concat(p.filter(variable="volume", step=len(plan))["mean"] for p, _ in chunks)

        return forecast

    return forecaster


class PlainGru(torch.nn.Module):
    """The next standardised volume by least squares, fed back for further steps."""

    def __init__(self, volumes):
        super().__init__()
        self.centre, self.spread = volumes.mean(), volumes.std()
        self.gru, self.head = torch.nn.GRU(6, 64), torch.nn.Linear(64, 1)

    def inputs(self, courses):
        kind = np.repeat(np.eye(3)[courses.patients.kind][:, None], DAYS, axis=1)
        volume = (courses.volume[..., None] - self.centre) / self.spread
        return tensor(np.concatenate([volume, kind, courses.given], axis=-1)).transpose(0, 1)

    def forward(self, x, memory=None):
        memory = self.gru(x, memory)[0]
        return x[..., 0] + self.head(memory)[..., 0], memory

    def loss(self, x, recorded):
        return ((self(x[:-1])[0] - x[1:, :, 0]) ** 2)[recorded[1:] > 0].mean()


def tensor(array):
    return torch.from_numpy(array).float().to(DEVICE)


def gru_forecaster(train, tune, seed):
    torch.manual_seed(seed)
    gru = PlainGru(train.volume[train.recorded]).to(DEVICE)
    (x, recorded), held = ((gru.inputs(c), tensor(c.recorded.T)) for c in (train, tune))
    optimiser, best = torch.optim.Adam(gru.parameters(), 3e-3), (np.inf, None)
    for _ in range(EPOCHS):
        for batch in torch.randperm(x.shape[1]).split(128):
            optimiser.zero_grad()
            gru.loss(x[:, batch], recorded[:, batch]).backward()
            optimiser.step()
        if (loss := gru.loss(*held).item()) < best[0]:
            best = loss, {name: weight.clone() for name, weight in gru.state_dict().items()}
    gru.load_state_dict(best[1])
    gru.requires_grad_(False)

    def forecaster(courses):
        who, day = np.nonzero(np.arange(DAYS) < courses.last[:, None])
        x = gru.inputs(courses)
        before = torch.nn.functional.pad(gru(x)[1], (0, 0, 0, 0, 1, 0))

        def forecast(plan):
            now, memory = x[day, who][None], before[day, who][None]
            for given in plan:
                now[0, :, 4:] = tensor(given)
                now[..., 0], memory = gru(now, memory)
            return now[0, :, 0].cpu().numpy() * gru.spread + gru.centre

        return forecast

    return forecaster


def last_value(courses):
    return lambda plan: courses.volume[np.arange(DAYS) < courses.last[:, None]]


def run(case):
    seed, gamma = case
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    rng = np.random.default_rng([seed, gamma])
    train, tune = (treat(count, gamma, rng) for count in (10_000, 1000))
    models = {"twin": twin_forecaster(train, tune, seed), "GRU": gru_forecaster(train, tune, seed)}
    results = []
    for blind in (True, False)[: 1 + bool(gamma)]:
        test = treat(TEST_PATIENTS, gamma, rng, blind=blind)
        for model, forecaster in {**models, "last value": last_value}.items():
            forecast = forecaster(test)
            for steps in (1, 6):
                errors = [
                    np.asarray(forecast(plan)) - truth for plan, truth in questions(test, steps)
                ]
                score = 100 * np.sqrt(np.nanmean(np.square(errors))) / DEATH
                results.append((blind, model, steps, gamma, seed, score))
    print(*results, sep="\n", file=sys.stderr, flush=True)
    return results


if __name__ == "__main__":
    cases = [(int(seed), gamma) for seed in sys.argv[1:] or "01" for gamma in (0, 2, 4)]
    with ProcessPoolExecutor(thread_count(), get_context("spawn")) as workers:
        rows = [row for results in workers.map(run, cases) for row in results]
    frame = pl.DataFrame(rows, ["blind", "model", "steps", "gamma", "seed", "score"], orient="row")
    score = pl.col("score")
    means = frame.group_by("blind", "steps", "model", "gamma").agg(
        mean=score.mean(), sd=score.std()
    )
    with pl.Config(tbl_rows=-1, float_precision=3):
        print(f"Simulated, on {DEVICE}.", means.sort(pl.all()))
