"""Say how a model was developed, calibrated and given its threshold.

Every sentence comes from the model's record, members, visits or weights, and none from a setting.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from secondsite.errors import listed
from secondsite.learners.base import Fittable, Model
from secondsite.learners.calibration import MIN_TUNE_EVENTS
from secondsite.learners.card import PLACEHOLDER_THRESHOLD, Card
from secondsite.learners.record import GIVEN, How, Record, Step
from secondsite.learners.tabular.model import CROSS_FOLDS, Committee
from secondsite.learners.trees.growing import FEWEST_OTHERS, OTHERS_PER_EVENT
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.validation import Validation
from secondsite.report.page import Supplement
from secondsite.report.words import counted, joined
from secondsite.sites.site import digests_in

if TYPE_CHECKING:
    from secondsite.learners.images.model import ImageModel
    from secondsite.learners.regression.model import RegressionModel
    from secondsite.learners.scikit_learn import ScikitLearnModel
    from secondsite.learners.twin.model import TwinModel
    from secondsite.training import Visit

NO_UNDERSAMPLING = "Training neither resampled nor reweighted the outcomes."
UNKNOWN_UNDERSAMPLING = "The model's file does not record whether training resampled the outcomes."
NO_FOLD_THRESHOLD = (
    "Some of the folds' models had too few tune patients to choose an alarm threshold, and none "
    "was given."
)
_AMONG = {
    "tune": "tune patients",
    "cross-fitted": f"training and tune patients, with {CROSS_FOLDS}-fold cross-fitting",
    "training": "the patients that the model was fitted to",
    "recalibration": "patients in the recalibration",
}
_UPDATES = "updated", "intercept updated", "monitored", "counted"
_CRITERIA = {
    "youden": "Youden's index",
    "utility": "the utility of the PhysioNet 2019 sepsis challenge",
}
_WHY_NOT_CALIBRATED: dict[How | None, str] = {
    "not asked": "this model's training fits no calibration",
    "few events": f"under {MIN_TUNE_EVENTS} of the patients for calibration had the event",
    "no fit": "no calibration could be fitted",
    "outdated": "the model was changed, and its calibration was not fitted again",
}


def development_supplement(model: Model, *, cross_validated: bool) -> Supplement:
    """Return the paragraphs on the model's development, its record, and any caution."""
    card, record = model.card, model.card.record
    training, undersampling = _training(model)
    first = [*training, undersampling]
    if card.changes:
        first.append(f"Its record lists these changes, in order: {'; '.join(card.changes)}.")
    second = [*_calibration(model), threshold_sentence(card)]
    folds = record.folds if cross_validated else ()
    paragraphs = (first, second, _folds(model, folds))
    metrics = {
        "calibration": record.calibration,
        "threshold": record.threshold,
        **(
            {"folds": [{"calibration": f.calibration, "threshold": f.threshold} for f in folds]}
            if folds
            else {}
        ),
    }
    return Supplement(
        cautions=risk_cautions(model, folds),
        limitations=_idle_limitation(model),
        development=[" ".join(filter(None, each)) for each in paragraphs if any(each)],
        undersampling=undersampling,
        metrics={"record": metrics},
    )


def _is_placeholder(model: Model) -> bool:
    """Return whether the model had too few events to learn any risk from."""
    if model.kind == "regression":
        regression = cast("RegressionModel", model)
        return not (regression.design.inputs or regression.events)
    return not getattr(model, "knows_outcome", True)


def _calibrates_itself(model: Model) -> bool:
    """Return whether its fit gives risks that need no calibration afterwards."""
    return model.kind in ("regression", "images") and not cast(Fittable, model).fits_calibration


def _why_not_calibrated(model: Model, record: Record) -> str:
    if record.state == "not asked" and _calibrates_itself(model):
        return ""
    why = _WHY_NOT_CALIBRATED.get(record.state, "")
    return why if model.card.outcome.task == "binary" else why.replace("event", "rarest outcome")


def risk_cautions(model: Model, folds: Sequence[Record]) -> list[str]:
    if _is_placeholder(model):
        return [
            "Every risk is a placeholder: too few training patients had the event, or lacked it."
        ]
    own = _why_not_calibrated(model, model.card.record)
    reasons = Counter(filter(None, (_why_not_calibrated(model, fold) for fold in folds)))
    if not reasons:
        whose = "The saved model's risks" if folds else "The risks"
        return [f"{whose} are not calibrated, because {own}."] if own else []
    where = (
        "in any fold"
        if reasons.total() == len(folds)
        else f"in {reasons.total():,} of the {len(folds):,} folds"
    )
    saved = " Nor are the saved model's." if own else " The saved model's are."
    return [f"The risks are not calibrated {where}, because {' or '.join(reasons)}.{saved}"]


def _idle_sites(model: Model) -> list[str]:
    """Return the development sites that gave a committee no member."""
    if not isinstance(model, Committee):
        return []
    fitted = {digest for member in model.members for digest in digests_in(member.key)}
    return [site.name for site in model.card.sites if site.trained and site.digest not in fitted]


def _idle_limitation(model: Model) -> list[str]:
    if not (idle := _idle_sites(model)):
        return []
    sites = len(model.card.trained_at)
    return [
        f"The model was fitted at only {sites - len(idle):,} of its {sites:,} development sites, "
        "since the others had too few patients with the event, or without it."
    ]


def _patients(step: Step, card: Card) -> str:
    """Describe the patients of a step, as in "at least 60 tune patients (under 15 with ...)"."""

    def count(rounded: int) -> str:
        if step.rounded_to == 1:
            return f"{rounded:,}"
        return f"at least {rounded:,}" if rounded else f"under {step.rounded_to:,}"

    who = _AMONG[step.among or "tune"]
    if step.patients is None or step.events is None:
        return who
    event = "the event" if card.outcome.task == "binary" else "the rarest outcome"
    return f"{count(step.patients)} {who} ({count(step.events)} with {event})"


def _calibration(model: Model) -> list[str]:
    """Return a sentence for each step, and one for the numbers that they led to."""
    card = model.card
    if not (steps := card.record.calibration):
        return ["The model was trained elsewhere, and no calibration has been fitted to it here."]
    text = [_calibration_step(model, step) for step in steps]
    unchanged = [
        name
        for name, line in zip(card.outcome.names, card.calibration, strict=True)
        if line == Calibration()
    ]
    if card.outcome.task == "binary" and not unchanged:
        (line,) = card.calibration
        text.append(
            f"The calibration that the model applies has an intercept of {line.intercept:z.3f} and "
            f"a slope of {line.slope:.3f}."
        )
    elif 0 < len(unchanged) < len(card.calibration):
        text.append(f"The risks of {listed(unchanged)} were left uncalibrated.")
    return text


def _calibration_step(model: Model, step: Step) -> str:
    if step.how == "not asked" and _calibrates_itself(model):
        return "Training fitted no further calibration."
    on, why = _patients(step, model.card), _why_not_calibrated(model, Record((step,)))
    fitted = f"The risks were calibrated by fitting {{}} on {on}."
    if step.among == "cross-fitted":
        fitted += f" The tune parts alone had under {MIN_TUNE_EVENTS} patients with the event."
    sentences = {
        "fitted": fitted.format("an intercept and a slope"),
        "intercept": fitted.format("an intercept"),
        "temperature": fitted.format("a temperature"),
        "updated": f"The intercept and slope were then updated on {on}.",
        "intercept updated": f"The intercept was then updated on {on}.",
        "monitored": "The intercept and slope were then updated as outcomes arrived.",
        "counted": "The intercept was then updated from a hospital's count of events.",
        "carried over": "After pruning, the logits were rescaled to match the unpruned model's.",
        "outdated": "The model was changed afterwards, and its calibration was not fitted again.",
        "unknown": "The model's first file does not record whether or how it was calibrated.",
    }
    return sentences.get(step.how, f"The risks were not calibrated in training, because {why}.")


def threshold_sentence(card: Card) -> str:
    """Say where the model's threshold came from. A model of several outcomes has none."""
    if card.threshold is None:
        return ""
    if not (steps := card.record.threshold):
        if all(step.how in _UPDATES for step in card.record.calibration):
            return "No alarm threshold was given, and none has been chosen for this model."
        return "No alarm threshold was given, and too few patients were at hand to choose one."
    first, later = steps[0], {step.how for step in steps[1:]}
    if first.how == "given":
        text = "The alarm threshold was given by the user"
    elif first.how in _CRITERIA:
        criterion, on = _CRITERIA[first.how], _patients(first, card)
        text = f"The alarm threshold was chosen to maximise {criterion} on {on}"
    else:
        text = "The model's file does not record how its alarm threshold was set"
        if card.threshold == PLACEHOLDER_THRESHOLD and not card.threshold_events:
            text += ", and its value is that of a placeholder"
    moved = " A recalibration then moved it with the risks." * ("moved" in later)
    kept = " It was not chosen again after the model changed." * ("outdated" in later)
    return f"{text}.{moved}{kept}"


def _fold_thresholds(folds: Sequence[Record]) -> str:
    if not all(fold.threshold for fold in folds):
        return NO_FOLD_THRESHOLD
    steps = [fold.threshold[0] for fold in folds]
    criteria = " or ".join(dict.fromkeys(_CRITERIA[step.how] for step in steps))
    return (
        f"Each fold's model chose its own alarm threshold without the patients that it scored, to "
        f"maximise {criteria} on {_fold_patients(steps)}."
    )


def _fold_patients(steps: Sequence[Step]) -> str:
    return ", or on ".join(dict.fromkeys(_AMONG[step.among or "tune"] for step in steps))


def _folds(model: Model, folds: Sequence[Record]) -> list[str]:
    """Say what was done to the folds' models, which may have had fewer events than the last."""
    if not folds:
        return []
    done = Counter(
        f"calibrated on {_fold_patients(fold.calibration)}"
        if fold.state == "fitted"
        else "left as fitted, with no further calibration"
        for fold in folds
    )
    each = [f"{count:,} {'was' if count == 1 else 'were'} {what}" for what, count in done.items()]
    how = "; ".join(each) if len(done) > 1 else f"each was {next(iter(done))}"
    text = [f"That describes the saved model. Of the {len(folds):,} models of the folds, {how}."]
    if model.card.threshold is not None:
        given = model.card.record.threshold == GIVEN
        text.append("All used the user's threshold." if given else _fold_thresholds(folds))
    return text


def has_alarms(card: Card, *, cross_validated: bool) -> bool:
    """Return whether every model that gave a run's risks had a threshold that means something."""
    return all(r.threshold for r in (card.record, *(card.record.folds if cross_validated else ())))


def with_threshold_of(
    card: Card, validation: Validation, *, cross_validated: bool = False
) -> Validation:
    """Return the validation of a model's risks, with the source of the threshold of its alarms."""
    source = threshold_sentence(card)
    own = bool(cross_validated and source and card.record.threshold not in (GIVEN, ()))
    if own:
        source = _fold_thresholds(card.record.folds)
    alarms = has_alarms(card, cross_validated=cross_validated)
    return replace(
        validation,
        threshold=validation.threshold if alarms else None,
        threshold_source=source,
        thresholds_by_site=own and alarms,
    )


def _training(model: Model) -> tuple[list[str], str]:
    """Return the sentences on what the model is and how it was fitted, and that on resampling."""
    if isinstance(model, Committee):
        return _committee(model)
    if model.kind == "regression":
        return _regression(cast("RegressionModel", model)), NO_UNDERSAMPLING
    if model.kind == "twin":
        return _twin(cast("TwinModel", model))
    if model.kind == "images":
        return _images(cast("ImageModel", model))
    return [f"The model is {model.description}."], ""


def _regression(model: "RegressionModel") -> list[str]:
    if _is_placeholder(model):
        return [
            "No regression was fitted, as too few training patients had the event, or lacked it."
        ]
    from secondsite.report.regression import regression_methods  # it imports the model

    return regression_methods(model)


def _committee(model: Committee) -> tuple[list[str], str]:
    members = model.members
    what = (
        "gradient-boosted trees, grown with LightGBM"
        if model.kind == "trees"
        else model.description
    )
    text = f"The model is one fit of {what}."
    if len(members) > 1:
        text = (
            f"The model is a committee of {len(members):,} fits of {what}, each to the training "
            "patients of one site or fragment. Its logit is the weighted mean of theirs."
        )
    if idle := _idle_sites(model):
        text += (
            f" Nothing was fitted at {listed(idle)}, where too few training patients had the "
            "event, or lacked it."
        )
    if model.kind != "trees":
        if balancing := cast("ScikitLearnModel", model).balancing:
            return [
                text
            ], f"The classifier weighed or resampled the outcomes, by {listed(balancing)}."
        return [text], "The classifier was given the outcomes in their own proportions."
    if any(member.undersampled is None for member in members):
        return [text], UNKNOWN_UNDERSAMPLING
    if not (names := [member.name for member in members if member.undersampled]):
        return [text], NO_UNDERSAMPLING
    return [text], (
        f"Rows without the event were undersampled at {listed(names)}: each bag of trees drew up "
        f"to {OTHERS_PER_EVENT} for each row with the event, or {FEWEST_OTHERS:,} if that is more. "
        "Its logit was then shifted back to the site's own event rate."
    )


def _twin(twin: "TwinModel") -> tuple[list[str], str]:
    from secondsite.learners.twin.fit import RATIO

    gives = "a risk and forecasts" if twin.forecasts else "a risk"
    text = [f"The model is a neural network (CalTwin) that gives {gives}."]
    text += _visits(twin.journey.visits)
    if not (visits := twin.ensemble_visits):
        return text, NO_UNDERSAMPLING
    if not (weight := twin.ensemble_weight):
        text.append("A static ensemble was trained too, but its weight in the risk is 0.")
        return text, "The part of the model that gives the risks was trained without resampling."
    text.append(
        f"The logit of a static ensemble is added to the network's, with a weight of {weight:.2g}."
    )
    if any(visit.applied is None for visit in visits):
        return text, UNKNOWN_UNDERSAMPLING
    if not (names := dict.fromkeys(v.name for v in visits if "undersampling" in (v.applied or ()))):
        return text, NO_UNDERSAMPLING
    return text, (
        f"The static ensemble was trained with undersampling at {listed(names)}: each epoch drew "
        f"at most {RATIO} rows without the event for each row with it. Its logit was then shifted "
        "back to the site's own event rate. The rest of the twin was trained without resampling."
    )


def _images(model: "ImageModel") -> tuple[list[str], str]:
    text = [f"The model is the backbone {model.network.architecture.name} with a linear head."]
    if model.network.settings.framing.crop == "disc":
        text.append("The optic disc was located in each photograph, which was cropped to it.")
    if members := model.members:
        text.append(
            f"{counted(len(members), 'head').capitalize()}, one for each site or fragment, "
            f"{'was' if len(members) == 1 else 'were'} fitted on the frozen backbone and "
            "calibrated by cross-fitting."
            + " The logit is their weighted mean."
            * (len(members) > 1)
        )
    text += _visits([visit for visit in model.journey.visits if visit.epochs])
    return text, NO_UNDERSAMPLING if model.journey.visits else ""


def _visits(visits: Sequence["Visit"]) -> list[str]:
    """Say in how many of a network's passes over a site each device of training acted."""
    if not visits:
        return []
    places = listed(dict.fromkeys(visit.name for visit in visits))
    passes = "one pass" if len(visits) == 1 else f"{len(visits):,} passes"
    epochs = counted(sum(visit.epochs for visit in visits), "epoch")
    text = [f"Its record has {passes} of training over a site, with {epochs} in all: {places}."]
    if any(visit.applied is None for visit in visits):
        return [
            *text,
            "It does not record which penalties acted, or whether training stopped early.",
        ]
    used = Counter(name for visit in visits for name in visit.applied or ())

    def share(count: int) -> str:
        return (
            ""
            if len(visits) == 1
            else " in every pass"
            if count == len(visits)
            else f" in {count:,} of the passes"
        )

    sentences = {
        "early stopping": "The tune loss chose the epoch that was kept{} (early stopping).",
        "Fisher anchor": "A Fisher anchor held the weights near those of earlier training{}.",
        "confidence penalty": "Confident mistakes were penalised{}.",
        "shortened step": "For lack of tune data to check it, only part of the change was kept{}.",
        "short schedule": "As the data were large, a short schedule with the Muon optimiser and a "
        "falling learning rate was followed{}, and its last epoch was kept.",
    }
    text += [words.format(share(used[name])) for name, words in sentences.items() if used[name]]
    if unused := [name for name in list(sentences)[:3] if not used[name]]:
        text.append(f"There was {joined([f'no {name}' for name in unused])}.")
    if idle := dict.fromkeys(visit.name for visit in visits if not visit.kept_epoch):
        text.append(f"At {listed(idle)}, a pass was discarded, as the tune loss did not fall.")
    return text
