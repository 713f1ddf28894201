"""A hospital's side: one request in, one reply out, and a record of what it sent."""

import hashlib
import json
import tempfile
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from secondsite.errors import InputError
from secondsite.evidence.site import SiteEvidence
from secondsite.evidence.subgroups import SMALL
from secondsite.federation.protocol import Payload, Reply, Request, SiteReport, packed, unpacked
from secondsite.models.base import load_model, remember
from secondsite.models.calibration import MIN_TUNE_PATIENTS
from secondsite.models.twin.model import Twin
from secondsite.models.twin.report import judge_forecasts
from secondsite.notices import keep_notices, kept_notices, logger, status
from secondsite.runs.cohort import Split, read_sites
from secondsite.runs.evaluate import Scored
from secondsite.runs.sources import only_site
from secondsite.runs.train import Course
from secondsite.storage.checkpoints import EpochFile
from secondsite.training.devices import choose_device
from secondsite.version import __version__
from secondsite.workflows.train import twin_course
from secondsite.workflows.train_images import image_course

SENT = "sent.jsonl"


@dataclass(frozen=True)
class Node:
    site: Path
    folder: Path  # for its record and its checkpoint
    validation_only: bool = False
    device: str = "auto"

    def answer(self, parcel: Payload) -> Payload:
        """Whatever goes wrong is told here, and only its kind is sent."""
        try:
            sent = self._answer(parcel)
        except InputError as error:
            status(f"Stopped: {error}")
            sent = packed(Reply("input"))
        except Exception:
            logger.exception("Stopped by a fault:")
            sent = packed(Reply("fault"))
        self._record(sent)
        return sent

    @keep_notices()
    def _answer(self, parcel: Payload) -> Payload:
        if json.loads(parcel.text)["version"] != __version__:
            return packed(Reply("version"))
        request = unpacked(Request, parcel)
        if self.validation_only and request.step != "validate":
            return packed(Reply("validation-only"))
        status(f"Asked to {request.step}.")
        with tempfile.TemporaryDirectory() as scratch:
            if start := Path(scratch, "model.safetensors") if parcel.model else None:
                start.write_bytes(parcel.model)
            if start and request.step in ("test", "validate"):
                return packed(self._score(request, start))
            course = self._course(request, start)
        model, site, (fragment,) = course.model, course.development[0], course.plan.fragments
        if request.step == "visit":
            tag = hashlib.sha256(f"{course.identity()}".encode()).hexdigest()
            epochs = EpochFile(self.folder / "epoch.safetensors", tag)
            course.trainer.visit(model, fragment, last=request.last, epochs=epochs)
            epochs.path.unlink(missing_ok=True)
        elif request.step == "arrive":
            course.trainer.arrive(model, fragment)
        else:
            course.trainer.settle(model, fragment)
        remember(model.card, [site])
        test, patients = course.parts[0].test, fragment.train.patients.n_unique()
        reply = Reply(None, site.digest, test.digest, patients, len(kept_notices()))
        return packed(reply, model.to_file().to_bytes())

    def _course(self, request: Request, start: Path | None) -> Course:
        given = {request.site: self.site}, (), start, request.options, choose_device(self.device)
        course: Course = (
            image_course(*given, request.backbone) if request.images else twin_course(*given)
        )
        only_site(course.development, "A node works")
        return course

    def _score(self, request: Request, start: Path) -> Reply:
        model = load_model(start, (), None, self.device)
        sites, _ = read_sites(model.reader(request.options.by), {request.site: self.site}, (), ())
        site = part = only_site(sites, "A node works")
        if request.step == "test":
            part = Split.of(site, model.card.split_seed).test
        else:
            model.meet(site)
        scored = Scored.of([part], [])
        evidence = scored.judge(scored.predictions(model), request.resamples).sites[0].evidence
        twin = model if isinstance(model, Twin) else None
        forecasts = judge_forecasts(twin, part.data, request.resamples) if twin else None
        found = SiteReport(site.simulated, _fit_to_send(evidence), forecasts)
        return Reply(None, site.digest, part.digest, 0, len(kept_notices()), found)

    def _record(self, sent: Payload) -> None:
        """The reply word for word, and all of a model file but its tensors' values."""
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "bytes": len(sent)}
        entry["reply"] = json.loads(sent.text)
        if sent.model:
            header = sent.model[8 : 8 + int.from_bytes(sent.model[:8], "little")]
            entry["model"] = json.loads(header) | {"sha256": hashlib.sha256(sent.model).hexdigest()}
        with (self.folder / SENT).open("a", encoding="utf-8") as record:
            record.write(json.dumps(entry) + "\n")
        status(f"Sent {len(sent):,} bytes; see {self.folder / SENT}.")


def _fit_to_send(evidence: SiteEvidence) -> SiteEvidence:
    """Resamples of a sum could be solved for its terms, a tiny site's curves show its rows, and a
    tiny subgroup's name is its patients' own value."""
    curves = evidence.curves if evidence.counts.patients >= MIN_TUNE_PATIENTS else {}
    subgroups = {
        column: [replace(g, name="a small group") if g.patients == SMALL else g for g in groups]
        for column, groups in evidence.subgroups.items()
    }
    return replace(
        evidence, draws={"auroc": evidence.draws["auroc"]}, curves=curves, subgroups=subgroups
    )
