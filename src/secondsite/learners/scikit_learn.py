"""Any scikit-learn classifier as a learner: a copy of it is fitted at each site, and averaged."""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from numbers import Integral
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
import sklearn
from pydantic import Field, TypeAdapter
from scipy.special import logit
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

from secondsite.errors import InputError, listed
from secondsite.learners import skops_file
from secondsite.learners.base import ClassifierFailed
from secondsite.learners.card import Card
from secondsite.learners.censoring import label_weights, rows_to_learn
from secondsite.learners.estimator import Learner
from secondsite.learners.options import ScikitLearnOptions
from secondsite.learners.registry import NeedsModules
from secondsite.learners.tabular.model import Committee, CommitteeDetails, Member, site_features
from secondsite.learners.tabular.summaries import Feature, feature_rows
from secondsite.notices import notice
from secondsite.sites.records.levels import Level, Name, category, level_of, variable_of
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site, SiteFragment
from secondsite.storage.model_file import ModelFile

TRIED_ROWS = 1000  # of the training rows, on which a fitted classifier is tried
LEAST_MARGIN, MOST_MARGIN = 1e-12, 0.01
_BALANCING = ("class_weight", "scale_pos_weight", "is_unbalance", "auto_class_weights")
_TAKE_TEXT = ("ColumnTransformer", "OneHotEncoder", "OrdinalEncoder", "TargetEncoder")


@dataclass(eq=False, repr=False)
class ScikitLearn(ScikitLearnOptions, Learner):
    """A user's own classifier, fitted at each site, averaged and calibrated."""

    classifier: Any = None


@dataclass(frozen=True)
class Inputs:
    """How a site's features are handed to its classifier, and how that one's output is read."""

    features: tuple[Feature, ...]
    unmeasured: tuple[int, ...] = ()  # those that a pipeline names, and that the site lacks
    commonest: tuple[Name, ...] = ()  # the commonest level of each category that is given as text
    fills: tuple[float | None, ...] = ()  # for each feature, what replaces a missing value
    flagged: tuple[int, ...] = ()  # the features whose absence has a column of its own
    # Probabilities are drawn in by this from 0 and 1, so that their logits are finite.
    margin: Annotated[float, Field(ge=LEAST_MARGIN, le=MOST_MARGIN)] = LEAST_MARGIN

    def columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named columns that the classifier gets for (N, L) features."""
        missing = np.isnan(rows)
        missing[:, self.unmeasured] = True
        fills = np.array(self.fills or np.nan, rows.dtype)
        rows, names = np.where(missing, fills, rows), [feature.name for feature in self.features]
        as_text = {category(usual) for usual in self.commonest}
        named = [
            pair for pair in zip(names, rows.T, strict=True) if category(pair[0]) not in as_text
        ]
        for usual in self.commonest:
            places = [at for at, name in enumerate(names) if category(name) == category(usual)]
            levels, each = [names[at] for at in places], rows[:, places]
            words = np.array([level_of(level) for level in levels], object)
            text = words[np.where((each == 1).any(1), (each == 1).argmax(1), levels.index(usual))]
            text[np.isnan(each[:, 0])] = np.nan
            named.append((variable_of(usual), text))
        named += [(f"{names[at]} (missing)", missing[:, at] * 1.0) for at in self.flagged]
        columns: dict[str, np.ndarray] = {}
        for name, values in named:
            while name in columns:  # a variable may be named like another's summary
                name += "_"
            columns[str(name)] = values
        return columns


@dataclass
class Fitted:
    """One site's fitted classifier."""

    classifier: Any
    inputs: Inputs
    content: bytes = b""  # its stored form, once that has been made

    def table(self, rows: np.ndarray) -> Any:
        """Return a frame for scikit-learn, and an array for libraries that refuse some names."""
        columns, steps = self.inputs.columns(rows), _steps(self.classifier)
        if not any(type(step).__module__.startswith("sklearn.") for step in steps):
            return np.column_stack(list(columns.values()))
        text = [name for name, values in columns.items() if values.dtype == object]
        if spellings := _listed_categories(steps):
            respelled = np.frompyfunc(lambda word: spellings.get(word, word), 1, 1)
            columns |= {name: respelled(columns[name]) for name in text}
        if find_spec("pandas"):  # some pipelines work on no other frame
            import pandas as pd

            types = (getattr(c, "dtype_include", "") for c in _selected_columns(self.classifier))
            as_categories = text if any("categor" in str(kind).lower() for kind in types) else ()
            return pd.DataFrame(columns).astype(dict.fromkeys(as_categories, "category"))
        return pl.DataFrame(
            pl.Series(name, [v if isinstance(v, str) else None for v in values], pl.String)
            if values.dtype == object
            else pl.Series(name, values)
            for name, values in columns.items()
        )

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """Return its log odds or, if it has none, its scores, which calibration then scales."""
        classifier, table, margin = self.classifier, self.table(rows), self.inputs.margin
        if hasattr(classifier, "predict_proba"):
            scores = logit(margin + (1 - 2 * margin) * _probabilities(classifier, table))
        elif hasattr(classifier, "decision_function"):
            scores = np.asarray(classifier.decision_function(table), float)
        else:
            scores = logit(np.where(classifier.predict(table), 1 - MOST_MARGIN, MOST_MARGIN))
        if not np.isfinite(scores).all():
            raise ValueError("its scores are not all finite")
        return scores.reshape(len(rows))


@dataclass(frozen=True)
class _Details(CommitteeDetails):
    """The JSON of the model's file."""

    scikit_learn: str  # the version that fitted it
    inputs: tuple[Inputs, ...]
    named: tuple[Feature, ...]


_DETAILS = TypeAdapter(_Details)


@dataclass
class ScikitLearnModel(Committee[Fitted]):
    """A fitted copy of the user's classifier from each site."""

    kind = ScikitLearnOptions.kind
    description = "a scikit-learn classifier"
    title = "Validation report for a scikit-learn classifier"
    no_member = "fits no classifier"
    otherwise = "Add `pooled=True`, or use a regression, which learns from sites of any size."
    threads = 1  # the user's classifier may have threads of its own, or not bear them

    classifier: Any = None  # not fitted
    named: tuple[Feature, ...] = ()  # those that its pipeline selects by name, at any site

    def __post_init__(self) -> None:
        self.name = ScikitLearnOptions(classifier=self.classifier).name
        described = f"the classifier {self.name}"
        vars(self).update(description=described, title=f"Validation report for {described}")

    @classmethod
    def check_options(cls, options: ScikitLearnOptions) -> None:
        given = options.classifier
        if isinstance(given, type) or not (hasattr(given, "get_params") and hasattr(given, "fit")):
            raise InputError("`classifier` must be one such as LogisticRegression().")
        with _failing_as(options.name, "could not be copied"):
            clone(given)
        if hasattr(given, "__sklearn_tags__") and not is_classifier(given):
            raise InputError(
                f"{options.name} is not a classifier. Give one, or a pipeline that ends in one."
            )

    def configure(self, options: ScikitLearnOptions) -> None:
        super().configure(options)
        self.check_options(options)
        if self.grown and options.name != self.name:
            raise InputError(
                f"The model in `from_model` is {self.description}, so {options.name} cannot be "
                "added to it."
            )
        self.classifier = clone(options.classifier)
        self.__post_init__()

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        super().check_sites(training, external)
        selected = _selected_columns(self.classifier)
        if any(isinstance(column, Integral | slice) for column in selected):
            notice(
                f"The pipeline of {self.name} selects columns by position, but it gets a site's "
                "variables in alphabetical order, with any text last. Select them by name."
            )
        if named := {column for column in selected if isinstance(column, str)}:
            each = (f for site in training for f in site_features(site.train, site.name)[1])
            self.named = tuple({f.key: f for f in each if _column_of(f) in named}.values())

    def learn(self, member: Member, train: Stays) -> Fitted:
        """Fit a copy to the site's rows as they are or, if it refuses NaN, with those filled in."""
        present = {_column_of(feature) for feature in member.features}
        absent = (feature for feature in self.named if _column_of(feature) not in present)
        features = tuple(f for part in (member.features, absent) for f in sorted(part, key=_key))
        rows, labels, weighing = self._training_rows(train, features)
        inputs = Inputs(features, tuple(range(len(member.features), len(features))))
        if not train.target.timed and any(
            type(step).__name__ in _TAKE_TEXT for step in _steps(self.classifier)
        ):
            by_count = (features[at].name for at in np.argsort(np.nansum(rows, 0), kind="stable"))
            commonest = {category(name): name for name in by_count if isinstance(name, Level)}
            inputs = replace(inputs, commonest=tuple(sorted(commonest.values())))
        missing, tried = np.isnan(rows), rows[:: 1 + len(rows) // TRIED_ROWS]
        gaps = missing.any(0)
        medians = [
            float(np.median(column[~absent])) if not absent.all() else 0.0
            for column, absent in zip(rows.T, missing.T, strict=True)
        ]

        def fitted_with(inputs: Inputs) -> Fitted:
            fitted = Fitted(self._copy_to_fit(), inputs)
            with _failing_as(self.name, f"could not be fitted at {member.name}", member.name):
                fitted.classifier.fit(fitted.table(rows), labels, **weighing)
                fitted.logits(rows[missing.argmax(0)])
            return fitted

        try:
            fitted = fitted_with(inputs)
        except ClassifierFailed:
            if not gaps.any():
                raise
            flagged = {(category(f.variable), f.summary): at for at, f in enumerate(features)}
            flags = tuple(at for at in flagged.values() if gaps[at] and not missing[:, at].all())
            fitted = fitted_with(replace(inputs, fills=tuple(medians), flagged=flags))
            notice(
                f"{self.name} takes no missing values. Each is replaced by the median of its "
                "site's training part, and a further column says that it was missing."
            )
        try:
            with _failing_as(self.name, "takes no missing values"):
                fitted.logits(np.full_like(rows[:1], np.nan))
        except ClassifierFailed:  # another site may lack what this one has in every row
            fills = (None if gap else median for gap, median in zip(gaps, medians, strict=True))
            fitted.inputs = replace(fitted.inputs, fills=fitted.inputs.fills or tuple(fills))
        if dropped := _left_out(fitted.classifier):
            notice(
                f"No rule in the pipeline of {self.name} selects {listed(dropped)}, so that is not "
                "used. It gets each variable as decimal numbers or as text."
            )
        if hasattr(fitted.classifier, "predict_proba"):
            with _failing_as(self.name, f"could not predict at {member.name}"):
                risks = _probabilities(fitted.classifier, fitted.table(tried))
            fitted.inputs = replace(fitted.inputs, margin=_margin(risks, len(rows)))
        return fitted

    def _training_rows(
        self, train: Stays, features: Sequence[Feature]
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Return the features, the labels and any weights, as an argument of the classifier's fit.

        With follow-up, a classifier that takes no weights gets each row as often as its weight.
        """
        weights, argument = label_weights(train), _weight_argument(self.classifier)
        if weights is not None and argument:
            chosen = weights > 0
            weighing = {argument: weights[chosen] / weights[chosen].mean()}
            rows, labels = feature_rows(train, features, chosen), train.labels[chosen]
        else:
            times = np.bincount(rows_to_learn(train), minlength=len(train.labels))
            rows, labels = feature_rows(train, features, times > 0), train.labels.repeat(times)
            rows, weighing = rows.repeat(times[times > 0], 0) if times.max() > 1 else rows, {}
        return self._in_precision(rows), labels.astype(int), weighing

    def _in_precision(self, rows: np.ndarray) -> np.ndarray:
        """The summaries of stays are too many for double precision."""
        return rows if self.card.step else rows.astype(np.float64)

    def _copy_to_fit(self) -> Any:
        """Return a seeded copy, with any weights of the user's labels given to our 0 and 1."""
        copy, card = clone(self.classifier), self.card
        changes: dict[str, Any] = {}
        for name, value in copy.get_params().items():
            setting = name.rpartition("__")[2]
            if setting == "random_state" and value is None:
                changes[name] = self.seed
            elif setting == "class_weight" and isinstance(value, dict):
                changes[name] = _weights_of_events(value, card)
        return copy.set_params(**changes) if changes else copy

    def feature_logits(self, rows: np.ndarray) -> np.ndarray:
        self.check_enough(())
        place, logits = {f.key: at for at, f in enumerate(self.features)}, np.zeros(len(rows))
        rows = np.column_stack([self._in_precision(rows), np.full(len(rows), np.nan, rows.dtype)])
        for member, fitted in zip(self.members, self.fits, strict=True) if len(rows) else ():
            columns = [place.get(feature.key, -1) for feature in fitted.inputs.features]
            unflagged = fitted.inputs.fills and not fitted.inputs.flagged
            if unflagged and np.isnan(rows[:, columns]).any():
                notice(f"{self.name} is given a training median where it takes no missing value.")
            with _failing_as(self.name, "could not predict"):
                logits += member.weight * fitted.logits(rows[:, columns])
        return logits / sum(member.weight for member in self.members)

    def settings(self) -> dict[str, object]:
        return {
            "model": f"a committee of copies of {self.name}" if len(self.grown) > 1 else self.name,
            "classifier": in_words(self.classifier),
            "scikit_learn": sklearn.__version__,
            **self.input_settings(),
            "members": len(self.grown),
            "seed": self.seed,
        }

    @property
    def balancing(self) -> list[str]:
        """The settings and steps by which the fitted copies weigh or resample the outcomes."""
        found = []
        for step in (step for fitted in self.fits for step in _steps(fitted.classifier)):
            given = step.get_params(deep=False)
            found += [name for name in _BALANCING if given.get(name) not in (None, False, 1)]
            found += [type(step).__name__] * ("sampling_strategy" in given)
        return list(dict.fromkeys(found))

    def learner_settings(self) -> dict[str, Any]:
        return {"classifier": clone(self.classifier)}

    def shareable(self) -> Self:
        if not self._stored[1]:
            notice(
                f"A file of {self.name} does not keep the privacy rule of our own models: a leaf "
                "or a coefficient may rest on one patient. Share it only as you would the data."
            )
        return self

    @cached_property
    def _stored(self) -> tuple[dict[str, np.ndarray], str]:
        """The tensors of its file, or else why it can have none."""
        try:
            each = {"classifier": skops_file.to_bytes(self.classifier)}
            for at, fitted in enumerate(self.fits):
                fitted.content = fitted.content or skops_file.to_bytes(fitted.classifier)
                each[str(at)] = fitted.content
        except skops_file.NotStorable as reason:
            return {}, f"{self.name} has no file, because {reason}. It still predicts in memory."
        return {name: np.frombuffer(content, np.uint8) for name, content in each.items()}, ""

    def to_file(self) -> ModelFile:
        fits, members = self.fits, tuple(self.members)
        inputs = tuple(fitted.inputs for fitted in fits)
        details = _Details(self.card, self.seed, members, sklearn.__version__, inputs, self.named)
        (tensors, why_not), plain = self._stored, _DETAILS.dump_python(details, mode="json")
        return ModelFile(self.kind, tensors, plain, {"fitted": (self.classifier, fits)}, why_not)

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        details = _DETAILS.validate_python(file.details)
        if "fitted" in file.modules:  # it has not left this process, and no fit is ever changed
            classifier, fits = file.modules["fitted"]
        elif not file.tensors:
            raise NeedsModules("lacks its classifier, which could not be stored. Train it again.")
        else:
            contents = {name: tensor.tobytes() for name, tensor in file.tensors.items()}
            classifier = clone(skops_file.from_bytes(contents["classifier"]))
            fits = [
                Fitted(skops_file.from_bytes(contents[str(at)]), inputs, contents[str(at)])
                for at, inputs in enumerate(details.inputs)
            ]
            for fitted in fits:
                with _failing_as("its classifier", "cannot predict"):
                    fitted.logits(np.full((1, len(fitted.inputs.features)), np.nan))
            if details.scikit_learn != sklearn.__version__:
                notice(
                    f"The model was fitted with scikit-learn {details.scikit_learn[:20]}, and this "
                    f"is {sklearn.__version__}, in which its risks may differ."
                )
        grown = {m.key: (m, fitted) for m, fitted in zip(details.members, fits, strict=True)}
        return cls(details.card, details.seed, grown, classifier, details.named)


def in_words(classifier: Any) -> str:
    """Return a classifier with every parameter that is not at its default, on one line."""
    is_sklearn = isinstance(classifier, sklearn.base.BaseEstimator)
    text = sklearn.base.BaseEstimator.__repr__(classifier, sys.maxsize) if is_sklearn else ""
    return re.sub(r" at 0x\w+", "", " ".join((text or repr(classifier)).split()))


@contextmanager
def _failing_as(name: str, what: str, site: str = "") -> Iterator[None]:
    """Name the classifier in its errors. While it is fitted at a `site`, tell of its warnings.

    A warning's text might quote a patient's value, so a notice gives only its kind.
    """
    routing = sklearn.config_context(enable_metadata_routing=False)
    with warnings.catch_warnings(record=True, action="always") as caught, routing:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            raise ClassifierFailed(f"{name} {what}. {type(error).__name__}: {cause}") from error
    if site and caught:
        kinds = dict.fromkeys(warning.category.__name__ for warning in caught)
        notice(f"{name} gave a {listed(kinds)} at {site}.", site)


def _probabilities(classifier: Any, table: Any) -> np.ndarray:
    return np.asarray(classifier.predict_proba(table), float)[:, 1]


def _margin(risks: np.ndarray, rows: int) -> float:
    """Where some risks are exactly 0 or 1, as a forest's are, return half the nearest other one's
    distance. A smaller margin would let those rows decide the calibration."""
    distances = np.minimum(risks, 1 - risks)
    if distances.all():
        return LEAST_MARGIN
    return float(min(max(distances[distances > 0].min(initial=1), 1 / rows) / 2, MOST_MARGIN))


def _steps(classifier: Any) -> list[Any]:
    """Return the classifier, and every estimator within it."""
    return [classifier, *(v for v in classifier.get_params().values() if hasattr(v, "get_params"))]


def _selected_columns(classifier: Any) -> list[Any]:
    """Return the names, positions and rules by which a `ColumnTransformer` selects columns."""
    chosen = [c for step in _steps(classifier) for *_, c in getattr(step, "transformers", ())]
    return [column for c in chosen for column in (c if np.ndim(c) else [c])]


def _weights_of_events(weights: dict[Any, float], card: Card) -> dict[int, float]:
    """Return a `class_weight` for the labels 0 and 1, which is how a classifier gets any two."""
    if card.classes and (unknown := weights.keys() - {*card.classes}):
        raise InputError(f"`class_weight` has {listed(unknown)}, which is not a label of `y`.")
    if not card.classes and weights.keys() == {0, 1} and not any(map(card.is_event, weights)):
        return weights  # a site's labels are words, and these are ours
    return {int(card.is_event(label)): weight for label, weight in weights.items()}


def _listed_categories(steps: Sequence[Any]) -> dict[str, str]:
    """Return the categories that the encoders list, by the lower case in which ours are held."""
    lists = (getattr(step, "categories", "auto") for step in steps)
    words = (word for each in lists if not isinstance(each, str) for one in each for word in one)
    return {word.strip().casefold(): word for word in words if isinstance(word, str)}


def _left_out(classifier: Any) -> list[str]:
    """Return the columns that a fitted `ColumnTransformer` drops, as no rule selects them."""
    return [
        str(step.feature_names_in_[column] if isinstance(column, Integral) else column)
        for step in _steps(classifier)
        if any(callable(chosen) for *_, chosen in getattr(step, "transformers", ()))
        for name, how, columns in getattr(step, "transformers_", ())
        if name == "remainder" and how == "drop"
        for column in columns
    ]


def _key(feature: Feature) -> tuple[str, bool, int]:
    """A classifier gets its columns in alphabetical order, since its settings may count on one."""
    return feature.key


def _column_of(feature: Feature) -> str:
    return variable_of(feature.name)


def _weight_argument(classifier: Any) -> str | None:
    """Return the argument of `fit` that takes the rows' weights to a pipeline's last step."""
    if steps := getattr(classifier, "steps", None):
        inner = _weight_argument(steps[-1][1])
        return inner and f"{steps[-1][0]}__{inner}"
    # An ensemble has that argument even if the classifiers within it do not.
    each = (step for step in _steps(classifier) if hasattr(step, "predict"))
    return "sample_weight" if all(has_fit_parameter(c, "sample_weight") for c in each) else None
