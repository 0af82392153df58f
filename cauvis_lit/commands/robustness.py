"""`robustness`: score a checkpoint on corrupted copies of the source domain's images."""

import math
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning import Fabric

from cauvis_lit.backbone.weights import hash_weights
from cauvis_lit.data import Split
from cauvis_lit.data.checks.splits import remarks
from cauvis_lit.data.corruptions import CLEAN, CORRUPTIONS, SEVERITIES, Condition, CorruptedBatches
from cauvis_lit.data.sampler import deal_batches
from cauvis_lit.distributed.collectives import gather
from cauvis_lit.distributed.launch import build_fabric, launch, precision_of
from cauvis_lit.distributed.signals import watch
from cauvis_lit.errors import UserError, require_extra
from cauvis_lit.evaluation.metrics import METRICS, score_domain
from cauvis_lit.evaluation.robustness import mean_performance, robustness_plot, robustness_table
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.training.callbacks.evaluation import by_image, join_images
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.training.seen_images import trained_on
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.console import err, out, progress_bar
from cauvis_lit.utils.outputs import OutputFolder

_SCORES, _PLOT = "robustness.json", "robustness.png"


def run(arguments: Namespace, overrides: list[str]) -> None:
    require_extra("robustness", "imagecorruptions")
    if unknown := set(arguments.corruptions or ()) - set(CORRUPTIONS):
        raise UserError(f"--corruptions: {min(unknown)} is not one of {', '.join(CORRUPTIONS)}")
    names = [name for name in CORRUPTIONS if name in (arguments.corruptions or CORRUPTIONS)]
    levels = sorted(set(arguments.severities or SEVERITIES))
    checkpoint = Checkpoint.read(arguments.ckpt_path)
    settings = settings_of(checkpoint, arguments.config, overrides)
    fabric, data = build_fabric(settings.trainer_arguments()), settings.data()
    launch(fabric)
    watch.resumes = True
    domain = data.domain_names()[0]
    split = data.domains[domain]
    images = _count_images(settings, split)

    default = checkpoint.path.with_name(f"robustness-{checkpoint.path.stem}")
    folder = OutputFolder(arguments.out or default, "robustness")
    pipeline = data.pipeline
    made_from = {
        "weights": hash_weights(checkpoint.state_dict),
        "data": split.fingerprint(),
        "images": images,
        "seed": settings.seed,
        "precision": precision_of(fabric),
        "sizes": [pipeline.size, pipeline.longest_side, data.published_min_size],
        "pixel_range": list(pipeline.pixel_range or ()),
        "model.nms_iou": settings.as_dict()["model"]["nms_iou"],
    }
    results = fabric.broadcast(_earlier(folder, made_from) if fabric.is_global_zero else {})
    results |= {"checkpoint": checkpoint.path.name, "domain": domain, "made_from": made_from}
    grid = results.setdefault("corruptions", {})
    wanted = [Condition(name, level) for name in names for level in levels]
    due = [] if "clean" in results else [CLEAN]
    due += [item for item in wanted if str(item.severity) not in grid.get(item.corruption, {})]
    if fabric.is_global_zero:
        for line in remarks(data, training=False, trained_on=trained_on(checkpoint, data)):
            err.print(line)
        err.print(f"{domain}, {images:,} images: {len(due)} of {len(wanted) + 1} scores are to do")
    if due:
        predictor = Predictor(checkpoint, settings, fabric)
        for (name, level), scores in _score(predictor, fabric, settings, split, images, due):
            (grid.setdefault(name, {}) if level else results)[str(level or name)] = scores
            folder.write_json(_SCORES, results)
    if fabric.is_global_zero:
        shown = {name: {str(level): grid[name][str(level)] for level in levels} for name in names}
        means = mean_performance(results["clean"], shown)
        over = {"averaged_over": {"corruptions": names, "severities": levels}}
        folder.write_json(_SCORES, results | means | over)
        folder.save_picture(_PLOT, robustness_plot(results["clean"], shown))
        out.print(robustness_table(results["clean"], shown))
        out.print(f"All figures are in {folder.path / _SCORES}, beside {_PLOT}.")


def _count_images(settings: Settings, split: Split) -> int:
    """How many of the first images are scored: the same on any number of devices."""
    limit, count = settings.trainer_arguments()["limit_val_batches"], len(split)
    if limit is not None:
        batch = settings.data().device_batch_size
        count = min(count, limit * batch if isinstance(limit, int) else math.ceil(limit * count))
    if not (split.truth.images < count).any():
        raise UserError(f"{split.folder}: the {max(0, count):,} images to score have no boxes")
    return count


def _earlier(folder: OutputFolder, made_from: dict[str, Any]) -> dict[str, Any]:
    """The scores that an earlier call has finished."""
    folder.claim([_SCORES, _PLOT])
    earlier = folder.read_json(_SCORES)
    before = earlier.get("made_from", made_from)
    if changed := [key for key in made_from if before.get(key) != made_from[key]]:
        raise UserError(
            f"{folder.path / _SCORES}: its scores are for other {', '.join(changed)}; "
            "delete it, or name another folder with --out"
        )
    return {key: earlier[key] for key in ("clean", "corruptions") if key in earlier}


def _score(
    predictor: Predictor,
    fabric: Fabric,
    settings: Settings,
    split: Split,
    images: int,
    conditions: list[Condition],
) -> Iterator[tuple[Condition, dict[str, float]]]:
    """On the first rank, each condition's scores as they are done."""
    data, first = settings.data(), fabric.is_global_zero
    batches = deal_batches(images, data.device_batch_size, fabric.global_rank, fabric.world_size)
    # One loader for all: each new worker would compile the glass blur anew.
    plan = [(condition, batch) for condition in conditions for batch in batches]
    dataset = CorruptedBatches(split, data.pipeline, settings.seed)
    loaded = iter(data.loader(dataset, plan, fabric))
    with progress_bar(first) as bar:
        task = bar.add_task("", total=len(plan))
        for condition in conditions:
            bar.update(task, description="{} {}".format(*condition))
            mine: dict[int, Any] = {}
            for inputs, indices in islice(loaded, len(batches)):
                mine |= by_image(predictor.detect(inputs), indices)
                bar.advance(task)
            mine = gather(mine)
            if first:
                found, truth = join_images(mine, split)
                scores = score_domain(found, truth, images, data.classes, data.published_min_size)
                yield condition, {key: scores[key] for key in METRICS}
