"""A hospital's side of a consortium: it answers each request, and records what it has sent."""

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from secondsite.errors import InputError, TooFewPatients
from secondsite.federation.protocol import (
    VERSION,
    Payload,
    Reply,
    Request,
    packed,
    unpacked,
)
from secondsite.federation.scoring import score
from secondsite.models.abilities import Averageable
from secondsite.models.base import PlannedVisit
from secondsite.models.registry import device_for, from_file, trainable_class
from secondsite.models.tune_sums import TuneSums
from secondsite.notices import keep_notices, kept_notices, logger, status
from secondsite.runs.sources import only_site
from secondsite.runs.train import Training, calibrate, prepare_training, train_across
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import header_of, parse_model_file

SENT = "sent.jsonl"


@dataclass(frozen=True)
class Node:
    """One hospital, which answers requests from the data at `site`."""

    site: Path
    folder: Path  # for its record and its checkpoint
    validation_only: bool = False
    device: str = "auto"

    def answer(self, payload: Payload) -> Payload:
        """Answer a request. If that fails, the cause is shown here, and only its kind is sent."""
        try:
            sent = self._answer(payload)
        except TooFewPatients as error:
            status(f"Stopped: {error}")
            sent = packed(Reply("small"))
        except InputError as error:
            status(f"Stopped: {error}")
            sent = packed(Reply("input"))
        except Exception:
            logger.exception("Stopped by a fault:")
            sent = packed(Reply("fault"))
        self._record(sent)
        return sent

    @keep_notices()
    def _answer(self, payload: Payload) -> Payload:
        if json.loads(payload.text)["version"] != VERSION:
            return packed(Reply("version"))
        request = unpacked(Request, payload)
        if self.validation_only and request.step != "validate":
            return packed(Reply("validation-only"))
        status(f"Asked to {request.step}.")
        kind = trainable_class(request.kind)
        device, model = device_for(kind, self.device), None
        if payload.model:
            source = "The coordinator's model"
            model = from_file(kind, parse_model_file(payload.model, source), source, device)
        sites = {request.site: self.site}
        if model and request.step in ("test", "validate"):
            return packed(score(request, model, sites))
        return self._train(
            request, prepare_training(kind, model, sites, (), request.options, device)
        )

    def _train(self, request: Request, training: Training) -> Payload:
        """Take one step of training at this hospital, and return the reply with the model."""
        site = only_site(training.cohort.development, "A node works")
        model, (fragment,) = training.model, training.schedule.fragments
        sums = None
        if request.step == "survey":
            model.survey(fragment, leaves=True)
        training.check_leaving()
        if request.step == "visit":
            tag = hashlib.sha256(f"{training.identity()}".encode()).hexdigest()
            epochs = EpochFile(self.folder / "epoch.safetensors", tag)
            visit = PlannedVisit(fragment, request.final)
            next(train_across(model, [visit], checkpoints=lambda _: epochs))
            epochs.path.unlink(missing_ok=True)
        elif request.step == "prepare":
            cast(Averageable, model).adopt_inputs(fragment)
        elif request.step == "finish":
            cast(Averageable, model).finish_averaging(fragment.tune)
        elif request.step == "calibrate":
            calibrate(model, [fragment])
        elif request.step == "sum":
            sums = TuneSums.of(model.tune_rows(fragment), model.card)
        if request.step != "survey":
            model.card.add_sites([site])
        test, patients = training.schedule.splits[0].test, fragment.train.patients.n_unique()
        reply: Reply = Reply(
            None, site.digest, test.digest, patients, len(kept_notices()), None, sums
        )
        return packed(reply, b"" if sums else model.to_file().to_bytes())

    def _record(self, sent: Payload) -> None:
        """Record the reply word for word, and all of a model file but its tensors' values."""
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "bytes": len(sent)}
        entry["reply"] = json.loads(sent.text)
        if sent.model:
            entry["model"] = header_of(sent.model) | {
                "sha256": hashlib.sha256(sent.model).hexdigest()
            }
        with (self.folder / SENT).open("a", encoding="utf-8") as record:
            record.write(json.dumps(entry) + "\n")
        status(f"Sent {len(sent):,} bytes; see {self.folder / SENT}.")
