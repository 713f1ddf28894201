"""What every kind of model in the registry must do. A new kind adds one entry to `examples`."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import shortcuts
from builders import classifier, first_stays, records, write
from sklearn.naive_bayes import GaussianNB

import secondsite
from secondsite import InputError
from secondsite.federation.protocol import Reply, SiteReport, packed, reply_type, unpacked
from secondsite.learners.abilities import Prunable, Summable
from secondsite.learners.base import Trainable
from secondsite.learners.fit import fit, read_for, with_tests
from secondsite.learners.linear_head import LinearHeadModel
from secondsite.learners.options import LEARNERS, options_of
from secondsite.learners.registry import from_file, load
from secondsite.learners.scikit_learn import ScikitLearnModel
from secondsite.report.models import forecast_evidence, forecast_supplement
from secondsite.report.writer import ScoredSites, evaluate
from secondsite.storage.model_file import parse_model_file, read_model_file

pytestmark = pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
KINDS = [*LEARNERS, "scikit-learn", "head"]


def able(ability):
    classes = {kind: options.model_class() for kind, options in LEARNERS.items()}
    classes |= {"head": LinearHeadModel, "scikit-learn": ScikitLearnModel}
    return [kind for kind in KINDS if issubclass(classes[kind], ability)]


@dataclass
class Example:
    """Two sites for one kind, and either settings to train it with or the file of a model."""

    sites: list[Path]
    settings: dict = field(default_factory=dict)
    model: Path | None = None

    def trained(self, kind, sites, incoming=None, *, only_scored=False):
        learner = GaussianNB() if kind == "scikit-learn" else kind
        options = options_of(learner, device="cpu", **({} if incoming else self.settings))
        read = read_for(options, sites, incoming=incoming)
        schedule = with_tests(options, read.development, 0)
        visits = schedule.scoring_visits() if only_scored else None
        model = fit(options, schedule, read.card, start=incoming, visits=visits)
        model.card.add_sites(read.development)
        return model


@pytest.fixture(scope="module")
def examples(hospitals, clinics, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    stays = [write(folder / f"{s.name}.csv", first_stays(records(s), 60)) for s in hospitals[:2]]
    Z, y, (weight, bias) = classifier("binary", 800, 12)
    for name, rows in (("a", slice(400)), ("b", slice(400, None))):
        np.savez(folder / name, features=Z[rows], labels=y[rows], weight=weight, bias=bias)
    with shortcuts.undrawn():
        head = secondsite.prune(folder / "a.npz", out=folder / "head", resamples=0).model
    tiny = {"backbone": "test_resnet", "weights": "random", "frozen": True, "size": 32}
    found = {
        "twin": Example(stays, {"epochs": 1}),
        "regression": Example(hospitals[:2]),
        "trees": Example(hospitals[:2]),
        "scikit-learn": Example(hospitals[:2]),
        "images": Example(clinics[:2], tiny),
        "head": Example([folder / "a.npz", folder / "b.npz"], model=head),
    }
    for kind, example in found.items():
        if not example.model:
            with shortcuts.rough_fisher(), shortcuts.large_batches(), shortcuts.few_paths():
                content = example.trained(kind, example.sites[0]).to_file().to_bytes()
            example.model = write(folder / f"{kind}.safetensors", content)
    return found


def opened(example):
    """The model, and the site that it has not learned from."""
    model = load(example.model, "cpu")
    (site,) = model.reader(())(example.sites[1])
    model.check_site(site)
    return model, site


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_survives_its_file_to_the_byte(kind, examples):
    model, site = opened(examples[kind])
    content = model.to_file().to_bytes()
    assert (model.kind, content) == (kind, examples[kind].model.read_bytes())
    again = from_file(type(model), parse_model_file(content, "it"), "it", "cpu")
    assert (again.card, again.settings()) == (model.card, model.settings())
    np.testing.assert_array_equal(again.logits(site.data), model.logits(site.data))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_lacks_a_part_is_called_damaged(kind, examples, tmp_path):
    file = read_model_file(examples[kind].model)
    spoiled = [replace(file, tensors={} if kind != "scikit-learn" else {"0": file.tensors["0"]})]
    spoiled += [replace(file, details=file.details | {key: None}) for key in file.details]
    for one in spoiled:
        with pytest.raises(InputError, match="is damaged"):
            load(write(tmp_path / "model.safetensors", one.to_bytes()), "cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_patient_s_logits_depend_on_nobody_else_and_change_nothing(kind, examples):
    model, site = opened(examples[kind])
    data, before = site.data, model.to_file().checksum()
    logits = model.logits(data)
    assert logits.shape == data.label_matrix.shape
    assert np.isfinite(logits).all() and logits.std() > 0  # noqa: PT018
    some = data.select(np.arange(len(data)) % 3 == 0)
    rows = data.keys()["id"].is_in(some.ids.implode()).to_numpy()
    np.testing.assert_allclose(model.logits(some), logits[rows], atol=1e-4)
    assert model.to_file().checksum() == before


@pytest.mark.parametrize("kind", KINDS)
def test_recalibration_makes_the_mean_risk_the_event_rate(kind, examples):
    example, (model, site) = examples[kind], opened(examples[kind])
    moved = secondsite.recalibrate(
        example.model, example.sites[1], intercept_only=True, shrink=False, resamples=0
    )
    rows = secondsite.predict(moved, example.sites[1]).predictions
    rows = rows.filter(~rows["id"].is_in(site.parts(0)[2].ids.implode()))
    assert rows["risk"].mean() == pytest.approx(rows["label"].mean(), rel=1e-4)
    assert not model.card.has_seen(site.digest)
    assert load(moved, "cpu").card.has_seen(site.digest)


@pytest.mark.parametrize("kind", able(Prunable))
def test_logits_are_the_head_on_the_features_that_the_mask_keeps(kind, examples):
    model, site = opened(examples[kind])
    features, head = model.features(site.data).copy(), model.head
    mask = model.mask & (np.arange(len(model.mask)) % 2 == 0)
    for kept in (model.mask, mask):
        model.replace_head(head, kept)
        expected = (features * kept) @ head.weight.T + head.bias
        np.testing.assert_allclose(model.logits(site.data), expected, atol=1e-4)


@pytest.mark.parametrize("kind", sorted({*able(Trainable)} - {*able(Summable)}))
def test_passing_the_file_on_equals_training_at_both_sites(kind, examples):
    """A kind that chooses its terms from all its sites cannot know of those that come later."""
    example = examples[kind]
    onward = example.trained(kind, example.sites[1], load(example.model, "cpu"))
    whole = example.trained(kind, example.sites)
    assert onward.card.sites == whole.card.sites
    onward.card = whole.card  # only the calibration differs
    assert onward.to_file().to_bytes() == whole.to_file().to_bytes()
    assert onward.to_file().checksum() != read_model_file(example.model).checksum()


@pytest.mark.parametrize("kind", able(Trainable))
def test_the_work_that_a_study_skips_changes_no_risk(kind, examples):
    example, (whole, site) = examples[kind], opened(examples[kind])
    model = example.trained(kind, example.sites[0], only_scored=True)
    risks = [one.card.risks(one.logits(site.data)) for one in (model, whole)]
    np.testing.assert_array_equal(*risks)


@pytest.mark.parametrize("kind", able(Trainable))
def test_its_own_evidence_reaches_a_coordinator_as_json(kind, examples):
    model, site = opened(examples[kind])
    (scored,) = evaluate(model, ScoredSites.of([], [site]), 0).validation.sites
    errors = forecast_evidence(model, site.data, 0)
    payload = packed(Reply(findings=SiteReport(True, scored.evidence, errors, 11)))
    received = unpacked(reply_type(type(model)), payload).findings.forecast_errors
    headings = {site.name: "there"}
    sent, got = (
        forecast_supplement(model, {site.name: one}, headings) for one in (errors, received)
    )
    assert copy.deepcopy(got) == copy.deepcopy(sent)  # a copy has its figures drawn
