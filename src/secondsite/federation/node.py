"""A hospital's side of a consortium: it answers each request, and records what it has sent."""

import hashlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import cast

from secondsite.disclosure import Limits, is_small
from secondsite.errors import InputError, TooFewPatients, listed
from secondsite.federation.masks import Masks
from secondsite.federation.protocol import (
    VERSION,
    Failure,
    Hello,
    Payload,
    Reply,
    Request,
    answer_question,
    packed,
    unpacked,
)
from secondsite.federation.scoring import score, unscored
from secondsite.learners.abilities import Averageable, Forecaster, Summable
from secondsite.learners.base import PlannedVisit, Trainable
from secondsite.learners.calibration import TuneSums
from secondsite.learners.card import SeenSite, SiteCounts
from secondsite.learners.fingerprint import fingerprint, hashed
from secondsite.learners.fit import Schedule, calibrate, new_model, read_for, with_tests
from secondsite.learners.options import TrainOptions, options_of
from secondsite.learners.registry import device_for, from_file
from secondsite.metrics.sums import FEWEST_MASKED, SUMS_OF_VALUES
from secondsite.notices import keep_notices, kept_notices, logger, status
from secondsite.sites.site import Site
from secondsite.sites.sources import only_site
from secondsite.storage.checkpoints import JobStore
from secondsite.storage.model_file import header_of, parse_model_file
from secondsite.storage.writing import write_files

SENT, PARTNERS = "sent.jsonl", "partners.json"


class _Refusal(InputError):
    """A request that would break one of the hospital's guards."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


@dataclass(frozen=True)
class Training:
    """A model at this hospital, with the hospital's data in its parts."""

    options: TrainOptions
    model: Trainable
    site: Site
    schedule: Schedule


@dataclass
class _Summing:
    """What a hospital keeps in memory for one series of totals."""

    training: Training
    closes: bool  # whether they are those of the calibration, and not of the fit
    masks: Masks = field(default_factory=Masks)
    contributors: list[object] = field(default_factory=list)
    partners: list[str] = field(default_factory=list)  # until they are on record


@dataclass
class Node:
    """One hospital, which answers requests from the data at `site`."""

    site: Path
    folder: Path  # for its records and its checkpoint
    validation_only: bool = False
    device: str = "auto"
    _summing: _Summing | None = field(default=None, init=False, repr=False, compare=False)

    def answer(self, payload: Payload) -> Payload:
        """Answer a request. If that fails, the cause is shown here, and only its kind is sent."""
        try:
            sent = self._answer(payload)
        except InputError as error:
            status(f"Stopped: {error}")
            usual: Failure = "small" if isinstance(error, TooFewPatients) else "input"
            sent = packed(Reply(error.failure if isinstance(error, _Refusal) else usual))
        except Exception:
            logger.exception("Stopped by a fault:")
            sent = packed(Reply("fault"))
        self._record(payload, sent)
        return sent

    @keep_notices()
    def _answer(self, payload: Payload) -> Payload:
        if json.loads(payload.text)["version"] != VERSION:
            return packed(Reply("version"))
        request = unpacked(Request, payload)
        if self.validation_only and request.step != "validate":
            return packed(Reply("validation-only"))
        if request.step in ("agree", "sum"):
            return self._sum(request, payload.model)
        self._summing = None
        status(f"Asked to {request.words}. What is sent is recorded in {self.folder / SENT}.")
        options = options_of(request.kind, **request.settings | {"device": self.device})
        kind = options.model_class()
        device, model = device_for(kind, self.device), None
        if payload.model:
            source = "The coordinator's model"
            model = from_file(kind, parse_model_file(payload.model, source), source, device)
        sites = {request.site: self.site}
        if model and request.step in ("test", "validate"):
            return packed(score(request, model, sites))
        if request.averaged:
            cast(Averageable, model).drop_anchor()
        read = read_for(options, sites, (), request.by, model, among_others=True)
        site = only_site(read.development, "A node works")
        schedule = with_tests(options, [site], read.card.split_seed)
        model = model or new_model(options, read.card, schedule)
        model.check_sites(schedule.fragments, ())
        return self._train(request, Training(options, model, site, schedule))

    def _train(self, request: Request, training: Training) -> Payload:
        """Take one step of training at this hospital, and return the reply with the model."""
        site, model, (fragment,) = training.site, training.model, training.schedule.sites
        # A hospital's own choice to show small counts is not for a report that others write.
        limits = model.card.limits = Limits.strictest([model.card.limits or Limits(), Limits()])
        seen = SeenSite.trained_at(site)
        hello, patients = None, 0
        if request.step in ("fit", "close"):
            self._summing = _Summing(training, closes=request.step == "close")
            hello = Hello(self._summing.masks.public_key, limits, seen, fragment.public_digest)
        elif request.step != "create":
            self._step(request, training)
            model.card.remember(seen)
        if request.averaged:  # FedAvg weighs the hospitals by their sizes
            patients = fragment.train.patients.n_unique()
            patients *= not is_small(patients, limits.min_patients)
        test = training.schedule.splits[0].test.public_digest
        reply: Reply = Reply(None, seen.digest, test, patients, len(kept_notices()), hello=hello)
        return packed(reply, b"" if hello else model.to_file().to_bytes())

    def _step(self, request: Request, training: Training) -> None:
        model, (fragment,) = training.model, training.schedule.require_training().fragments
        if request.step == "visit":
            if isinstance(model, Summable):
                self._require_same_partners(training, [request.site])
            store = JobStore(self.folder)
            tag = hashed(fingerprint(training.options, [training.site], model.to_file().checksum()))
            model.fit_site(PlannedVisit(fragment, request.final), store.epoch_file(tag))
            store.remove(["epoch"])
        elif request.step == "prepare":
            cast(Averageable, model).adopt_inputs(fragment)
        elif request.step == "finish":
            cast(Averageable, model).finish_averaging(fragment.tune)
        elif request.step == "calibrate":
            calibrate(model, [fragment], [fragment])

    def _sum(self, request: Request, question: bytes) -> Payload:
        """Agree on masks with the other hospitals, or send masked sums."""
        if not (summing := self._summing):
            raise _Refusal("restarted", "This node has started again, so it has no masks.")
        if request.step == "sum":
            if summing.partners and request.method in SUMS_OF_VALUES:
                self._require_same_partners(summing.training, summing.partners)
                summing.partners = []
            sums = answer_question(request.method, question, summing.contributors)
            reply: Reply = Reply(notices=len(kept_notices()), shape=sums.shape)
            return packed(reply, summing.masks.masked(sums, question))
        training, alone = summing.training, len(request.keys) < FEWEST_MASKED
        site, model, (fragment,) = training.site, training.model, training.schedule.sites
        if Limits.strictest([request.limits, model.card.limits or Limits()]) != request.limits:
            raise _Refusal("limits", "The coordinator asks for lower limits than this hospital's.")
        model.card.limits = request.limits
        summing.partners = sorted(request.keys)
        summing.masks.agree(list(request.keys.values()))
        if summing.closes:
            cross_fit = partial(model.cross_fitted_rows, fragment, training.schedule.fragments)
            tune = TuneSums(model.tune_rows(fragment), model.card, alone=alone, cross_fit=cross_fit)
            counts = SiteCounts(site, model.card, False, alone, unscored(site, model.card))
            summing.contributors = [tune, counts]
            if isinstance(model, Forecaster) and model.gives_effects:
                summing.contributors.append(model.effect_sums(fragment))
        else:
            summing.contributors = [cast(Summable, model).contributor(fragment)]
        return packed(Reply(notices=len(kept_notices())))

    def _require_same_partners(self, training: Training, names: list[str]) -> None:
        """Refuse a fit whose totals could be subtracted from those of an earlier one.

        Two totals that differ by one hospital give that hospital's sums away, unless fewer than
        three took part both times. Two that differ by a few patients give those away.
        """
        path, site = self.folder / PARTNERS, training.site
        known = json.loads(path.read_bytes()) if path.exists() else {}
        now = {"partners": names, "data": site.public_digest}
        before, consent = known.get(site.name, now), f"To allow it all the same, delete {path}."
        if (
            before["partners"] != names
            and max(len(before["partners"]), len(names)) >= FEWEST_MASKED
        ):
            raise _Refusal(
                "partners",
                f"This hospital's sums have been added to those of {listed(before['partners'])}. A "
                f"total with {listed(names)} would give away the sums of a hospital that is in "
                f"only one of the two. {consent}",
            )
        if before["data"] != now["data"]:
            raise _Refusal(
                "changed",
                "This hospital's data have changed since its last sums. If only a few patients are "
                f"new, gone or corrected, the difference would give their rows away. {consent}",
            )
        write_files({path: json.dumps(known | {site.name: now}).encode()})

    def _record(self, asked: Payload, sent: Payload) -> None:
        """Record the reply word for word, but for masked numbers and the values of tensors."""
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "bytes": len(sent)}
        entry["reply"] = reply = json.loads(sent.text)
        digest = {"sha256": hashlib.sha256(sent.model).hexdigest()}
        if reply["shape"] is not None:
            entry["masked_sums"] = {"of": json.loads(asked.text)["method"]} | digest
        elif sent.model:
            entry["model"] = header_of(sent.model) | digest
        with (self.folder / SENT).open("a", encoding="utf-8") as record:
            record.write(json.dumps(entry) + "\n")
