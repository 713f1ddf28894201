"""The commands under `train`, which differ only in their options."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from secondsite.commands.resumable import resumable_run
from secondsite.errors import InputError, require_range
from secondsite.experiments.validation import MAX_RESAMPLES, RESAMPLES
from secondsite.learners.fit import prepare_training
from secondsite.learners.options import BackboneOptions, TrainOptions
from secondsite.learners.registry import load_as, trainable_class
from secondsite.ranks import on_first_rank
from secondsite.report.results import Run
from secondsite.sites.sources import Place, Sources, subgroup_columns


def train(
    kind: str,
    sites: Sources,
    out: Place,
    options: TrainOptions,
    external: Sources = (),
    from_model: Place | None = None,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Train a model of any registered kind site by site, score it, and write the run folder."""
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    model_class = trainable_class(kind)
    with resumable_run(model_class, Path(out), device, force) as run:
        incoming = load_as(model_class, Path(from_model), run.device) if from_model else None
        training = prepare_training(model_class, incoming, sites, external, options, run.device)
        training.model.check_enough(training.schedule.fragments)
        model = run.train(training) if options.trains else training.model
        return on_first_rank(lambda: run.finish(model, training, resamples))


def train_regression(
    sites: Sources,
    out: Place,
    *,
    external: Sources = (),
    from_model: Place | None = None,
    fragments: int = 1,
    pooled: bool = False,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    seed: int | None = None,
    resamples: int = RESAMPLES,
    force: bool = False,
) -> Run:
    """Fit a logistic regression with splines site by site, score it, and write a run folder.

    It learns from sums over the sites, and equals the fit to their pooled rows. The report has its
    coefficients, a plot of each effect and its risk equation.

    Args:
        sites: The development sites. Each is a path, a data frame or the result of
            `describe_site`. Give several as a list, or as a dict by name.
        out: The run folder to write.
        external: Sites that are only scored, in the same forms as `sites`.
        from_model: The file or run folder of a model to which the sites are added. A site that it
            has learned from replaces its earlier term. The command calls it `--from`.
        fragments: The number of fragments, by patient, into which each site's training part is cut.
        pooled: Whether to train on all sites' data at once, as a baseline.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column that forms subgroups, or a list of them.
        seed: The seed of the split, for a new model.
        resamples: The number of resamples of patients, from which the intervals come.
        force: Whether to overwrite earlier results.

    Returns:
        The run, with its model's path, its predictions, its metrics and its report.
    """
    options = TrainOptions(
        fragments, pooled=pooled, positive=positive, by=tuple(subgroup_columns(by)), seed=seed
    )
    return train("regression", sites, out, options, external, from_model, resamples, force=force)


def train_trees(
    sites: Sources,
    out: Place,
    *,
    external: Sources = (),
    from_model: Place | None = None,
    fragments: int = 1,
    pooled: bool = False,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    seed: int | None = None,
    resamples: int = RESAMPLES,
    force: bool = False,
) -> Run:
    """Grow boosted trees at each site, average them, score the result, and write a run folder.

    The order of the sites does not matter. An interrupted run resumes when it is called again with
    the same arguments.

    Args:
        sites: The development sites. Each is a path, a data frame or the result of
            `describe_site`. Give several as a list, or as a dict by name.
        out: The run folder to write.
        external: Sites that are only scored, in the same forms as `sites`.
        from_model: The file or run folder of a model to which the sites are added. A site that it
            has learned from replaces its earlier trees. The command calls it `--from`.
        fragments: The number of fragments, by patient, into which each site's training part is cut.
        pooled: Whether to train on all sites' data at once, as a baseline.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column that forms subgroups, or a list of them.
        seed: The seed of the training and, for a new model, of the split.
        resamples: The number of resamples of patients, from which the intervals come.
        force: Whether to overwrite earlier results.

    Returns:
        The run, with its model's path, its predictions, its metrics and its report.
    """
    options = TrainOptions(
        fragments, pooled=pooled, positive=positive, by=tuple(subgroup_columns(by)), seed=seed
    )
    return train("trees", sites, out, options, external, from_model, resamples, force=force)


def train_twin(
    sites: Sources,
    out: Place,
    *,
    external: Sources = (),
    from_model: Place | None = None,
    fragments: int = 1,
    rounds: int = 1,
    pooled: bool = False,
    preset: str | None = None,
    fisher: float | None = None,
    cmp: float | None = None,
    cmp_form: str | None = None,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    epochs: int | None = None,
    seed: int | None = None,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
    image_model: Place | None = None,
) -> Run:
    """Train a CalTwin on stays or visits at each site in turn, score it, and write a run folder.

    An argument that is left at None comes from the incoming model if there is one, and otherwise
    from the preset. An interrupted run resumes when it is called again with the same arguments.

    Args:
        sites: The development sites, in visiting order. Each is a path, a data frame or the result
            of `describe_site`. Give several as a list, or as a dict by name.
        out: The run folder to write.
        external: Sites that are only scored, in the same forms as `sites`.
        from_model: The file or run folder of a model to train further. The command calls it
            `--from`.
        fragments: The number of fragments, by patient, into which each site's training part is cut.
        rounds: How many times the model visits every fragment.
        pooled: Whether to train on all sites' data at once, as a baseline.
        preset: `"default"`, or `"paper"` for the published method.
        fisher: The weight of the Fisher anchor.
        cmp: The weight of the confidence penalty.
        cmp_form: The form of that penalty, `"ratio"` or `"excess"`.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column that forms subgroups, or a list of them.
        epochs: The most epochs at one visit.
        seed: The seed of the training and, for a new model, of the split.
        resamples: The number of resamples of patients, from which the intervals come.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.
        image_model: The file or run folder of an image model, through which the twin reads the
            photographs of visits. By default it reads them with the default frozen backbone.

    Returns:
        The run, with its model's path, its predictions, its metrics and its report.
    """
    groups = tuple(subgroup_columns(by))
    options = TrainOptions(
        fragments, rounds, pooled, preset, fisher, cmp, cmp_form, positive, groups, epochs, seed
    )
    options = replace(options, image_model=None if image_model is None else str(image_model))
    return train("twin", sites, out, options, external, from_model, resamples, device, force)


def train_images(
    sites: Sources,
    out: Place,
    *,
    external: Sources = (),
    backbone: Place | None = None,
    weights: Place | None = None,
    frozen: bool | None = None,
    size: int | None = None,
    crop: str | None = None,
    mean: str | Sequence[float] | None = None,
    std: str | Sequence[float] | None = None,
    classes: str | Sequence[str] = (),
    from_model: Place | None = None,
    fragments: int = 1,
    rounds: int = 1,
    pooled: bool = False,
    preset: str | None = None,
    fisher: float | None = None,
    cmp: float | None = None,
    cmp_form: str | None = None,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    epochs: int | None = None,
    seed: int | None = None,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Train a classifier of photographs at each site in turn, score it, and write a run folder.

    An argument that is left at None comes from the incoming model if there is one, and otherwise
    from the preset. An interrupted run resumes when it is called again with the same arguments.

    Args:
        sites: The development sites, in visiting order. Each is a path, a data frame or the result
            of `describe_site`. Give several as a list, or as a dict by name.
        out: The run folder to write.
        external: Sites that are only scored, in the same forms as `sites`.
        backbone: The name of a timm model or of a repository, or a checkpoint's file or folder.
        weights: A file of weights, or `"random"`, in place of the pretrained ones.
        frozen: Whether the backbone is left as it is. By default it is, unless a backbone or the
            `paper` preset is named.
        size: The side of the network's input, in pixels.
        crop: `"retina"` crops to the retina, `"centre"` crops to the centre as RETFound does, and
            `"none"` stretches the whole picture.
        mean: What is subtracted from pixels that run from 0 to 1: one number, or one for each
            colour.
        std: What they are then divided by, in the same form.
        classes: With `epochs=0`, the labels that the checkpoint's outputs stand for, in its order.
        from_model: The file or run folder of a model to train further. The command calls it
            `--from`.
        fragments: The number of fragments, by patient, into which each site's training part is cut.
        rounds: How many times the model visits every fragment.
        pooled: Whether to train on all sites' data at once, as a baseline.
        preset: `"default"`, or `"paper"` for the published method.
        fisher: The weight of the Fisher anchor.
        cmp: The weight of the confidence penalty.
        cmp_form: The form of that penalty, `"ratio"` or `"excess"`.
        positive: The label that stands for the event, or a cut of grades such as `">=2"`.
        by: A column that forms subgroups, or a list of them.
        epochs: The most epochs at one visit. With 0, a checkpoint keeps its own head and is not
            trained.
        seed: The seed of the training and, for a new model, of the split.
        resamples: The number of resamples of patients, from which the intervals come.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.

    Returns:
        The run, with its model's path, its predictions, its metrics and its report.
    """
    groups, outputs = tuple(subgroup_columns(by)), None
    if epochs == 0 and not from_model:
        outputs = tuple(
            classes.split(",") if isinstance(classes, str) and classes else classes or ()
        )
        pooled, epochs = True, None
    elif classes:
        raise InputError("--classes names a checkpoint's outputs, for --epochs 0. Leave it out.")
    options = TrainOptions(
        fragments, rounds, pooled, preset, fisher, cmp, cmp_form, positive, groups, epochs, seed
    )
    shape = BackboneOptions.of(
        backbone=backbone, weights=weights, frozen=frozen, size=size, crop=crop, mean=mean, std=std
    )
    options = replace(options, backbone=shape, checkpoint_classes=outputs)
    return train("images", sites, out, options, external, from_model, resamples, device, force)
