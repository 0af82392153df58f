"""`predict`: detect objects in images and videos, draw them, and list them in `detections.json`."""

from argparse import Namespace
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from signal import Signals
from typing import Any

import numpy as np
from lightning import Fabric
from torch.utils.data import Dataset

from cauvis_lit.data.checks.problems import printable
from cauvis_lit.data.images import IMAGE_SUFFIXES, read_image
from cauvis_lit.data.sampler import cut
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.data.video import VIDEO_SUFFIXES, Frame, Video
from cauvis_lit.distributed.collectives import from_each_rank, largest_over_ranks
from cauvis_lit.distributed.launch import build_fabric, launch
from cauvis_lit.distributed.signals import watch
from cauvis_lit.errors import Stopped, UserError
from cauvis_lit.evaluation.coco_results import CocoResults
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.structures import Inputs
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.background import background, one_ahead
from cauvis_lit.utils.console import err, out, progress_bar
from cauvis_lit.utils.files import walk_files
from cauvis_lit.utils.outputs import JsonList, OutputFolder
from cauvis_lit.visualization.video_writer import writing_video

_DETECTIONS, _COCO_RESULTS = "detections.json", "coco_results.json"
_KEPT_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".mp4", ".png", ".tif", ".tiff", ".webp"}

_Found = list[dict[str, Any]]
_Result = tuple[dict[str, Any], _Found] | UserError  # The first part names the image or frame.


def run(arguments: Namespace, overrides: list[str]) -> None:
    if not 0 <= arguments.threshold <= 1:
        raise UserError(f"--threshold: {arguments.threshold} is not from 0 to 1")
    files, remarks = _find_files(arguments.source, arguments.out)
    checkpoint = Checkpoint.read(arguments.ckpt_path)
    settings = settings_of(checkpoint, arguments.config, overrides)
    coco = None
    if arguments.coco:
        if videos := [path for path in files.values() if _is_video(path)]:
            raise UserError(f"{videos[0]}: --coco is for images, and this is a video")
        labels = None if arguments.coco is True else arguments.coco
        coco = CocoResults(list(files), settings.data().classes, labels)
    fabric = build_fabric(settings.trainer_arguments())
    launch(fabric)
    for line in remarks if fabric.is_global_zero else ():
        err.print(printable(line))
    predictor, pictures = Predictor(checkpoint, settings, fabric), not arguments.no_pictures
    job = Prediction(
        predictor, fabric, settings, arguments.out, arguments.threshold, pictures, coco
    )
    job.run(files)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _drawn_name(name: str, names: Container[str]) -> str:
    """Of the picture or video of a file's detections. It is not that of another file's."""
    if (path := Path(name)).suffix.lower() in _KEPT_SUFFIXES:
        return name
    suffix = ".mp4" if _is_video(path) else ".png"
    while name in names:
        name += suffix
    return name


def _find_files(source: Path, folder: Path) -> tuple[dict[str, Path], list[str]]:
    """Each file's path by its name within `source`, and lines that say what is skipped."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder")
    if not source.is_dir():
        return {source.name: source}, []
    files, skipped = {}, dict[str, list[Path]]()
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    for path in walk_files(source, skipped=folder):
        if path.suffix.lower() in suffixes:
            files[path.relative_to(source).as_posix()] = path
        else:
            skipped.setdefault(path.suffix.lower(), []).append(path)
    if not files:
        raise UserError(f"{source}: holds no images or videos ({', '.join(sorted(suffixes))})")
    remarks = [
        f"Skipped {len(paths):,} file(s) of a type that is not read, such as {paths[0]}"
        for paths in skipped.values()
    ]
    if folder.is_dir() and source.resolve() in folder.resolve().parents:
        remarks.append(f"{folder} is for the results, so nothing in it is read.")
    return files, remarks


@dataclass
class Prediction:
    """The ranks take batches in turn, so the first can write each result as it comes, in order."""

    predictor: Predictor
    fabric: Fabric
    settings: Settings
    folder: Path
    threshold: float = 0.3
    pictures: bool = True
    coco: CocoResults | None = None

    def run(self, files: dict[str, Path]) -> None:
        """One bad file must not cost all the others' results, so its error comes last."""
        self._output, self._signal = OutputFolder(self.folder, "predict"), 0
        self._drawn = {name: _drawn_name(name, files) for name in files}
        if first := self.fabric.is_global_zero:
            self._claim(files)
        self.fabric.barrier()
        watch.unsaved = True
        problems = self._write_results(files)
        self.fabric.barrier()
        if problems and first:
            for problem in problems if self._signal else problems[:-1]:
                err.print(f"error: {problem}")
            if not self._signal:
                raise problems[-1]
        if self._signal:
            message = f"Stopped by {Signals(self._signal).name}. The results so far are kept."
            raise Stopped(message, 128 + self._signal)

    def _claim(self, files: dict[str, Path]) -> None:
        drawn = list(self._drawn.values()) if self.pictures else []
        sources = {path.resolve() for path in files.values()}
        for path in (self.folder / name for name in drawn):
            if path.resolve() in sources:
                kind = "video" if _is_video(path) else "image"
                raise UserError(f"{path}: --out would replace this {kind} with one of detections")
        self._output.claim([*drawn, _DETECTIONS, *([_COCO_RESULTS] if self.coco else [])])

    def _write_results(self, files: dict[str, Path]) -> list[UserError]:
        """Returns the errors of single files. Any other is raised once the lists are saved."""
        images = {name: path for name, path in files.items() if not _is_video(path)}
        videos = (self._video(name, path) for name, path in files.items() if name not in images)
        problems, seen, first = list[UserError](), 0, self.fabric.is_global_zero
        detections, results = (JsonList(self._output, n) for n in (_DETECTIONS, _COCO_RESULTS))
        failure = None
        with progress_bar(first) as self._bar, detections, results:
            try:
                for result in chain(self._images(images), chain.from_iterable(videos)):
                    if isinstance(result, UserError):
                        problems.append(result)
                    elif first:
                        seen, (origin, found) = seen + 1, result
                        detections.extend(origin | item for item in self._kept(found))
                        if self.coco:
                            results.extend(self.coco.rows(origin["image"], found))
            except UserError as error:
                failure = error
        if seen:
            kinds = "image(s)" if len(images) == len(files) else "image(s) and frames"
            path = self.folder / _DETECTIONS
            out.print(f"{detections.count:,} detection(s) in {seen:,} {kinds}: {path}")
        if failure:
            raise failure
        return problems

    def _stopping(self) -> bool:
        """Whether any rank has had a signal. All ask after the same batch."""
        [self._signal] = largest_over_ranks([watch.signal], self.fabric.device)
        return bool(self._signal)

    def _images(self, images: dict[str, Path]) -> Iterator[_Result]:
        if not images:
            return
        names, fabric, data = list(images), self.fabric, self.settings.data()
        batches = cut(list(range(len(names))), data.device_batch_size)
        plan = batches[fabric.global_rank :: fabric.world_size]
        loader = data.loader(_Readable(list(images.values()), data.pipeline), plan, fabric)
        loaded: Iterator[Any] = chain(loader, repeat(({}, None, {})))
        task = self._bar.add_task("images", total=len(names))
        with background(max(1, loader.num_workers)) as later:
            for originals, inputs, results in islice(loaded, -(-len(batches) // fabric.world_size)):
                for (index, image), found in zip(
                    originals.items(), self._detect(inputs), strict=True
                ):
                    results[index] = {"image": names[index]}, found
                    if self.pictures:
                        later(self._save, names[index], image, found)
                for part in from_each_rank(results):
                    self._bar.advance(task, len(part))
                    yield from (part[index] for index in sorted(part))
                if self._stopping():
                    break

    def _video(self, name: str, path: Path) -> Iterator[_Result]:
        """Every rank decodes all frames and detects in its share; the first draws them all."""
        if self._signal:
            return
        try:
            video = Video(path, self.predictor.pipeline.pixel_range)
        except UserError as error:
            yield error
            return
        task, count, add = (
            self._bar.add_task("seconds", total=round(video.seconds) or None),
            0,
            None,
        )
        with ExitStack() as writer:
            with background(1) as later:
                for frames, inputs in one_ahead(self._rounds(video)):
                    if self.pictures and self.fabric.is_global_zero and not add:
                        add = writer.enter_context(
                            writing_video(self._output, self._drawn[name], video.rate)
                        )
                    results = chain.from_iterable(from_each_rank(self._detect(inputs)))
                    for frame, found in zip(frames, results, strict=True):
                        if add:
                            later(self._add_frame, add, frame, found)
                        yield {"image": name, "frame": count, "time": round(frame.time, 6)}, found
                        count += 1
                    self._bar.update(task, completed=frames[-1].time)
                    if self._stopping():
                        break
            try:
                writer.close()
            except UserError as error:
                yield error
        self._bar.remove_task(task)
        if video.problem:
            yield video.problem

    def _rounds(self, video: Video) -> Iterator[tuple[list[Frame], Inputs | None]]:
        """A batch of frames for each rank, and this rank's as inputs."""
        frames, size = video.frames(), self.settings.data().device_batch_size
        while taken := list(islice(frames, size * self.fabric.world_size)):
            mine = [frame.image for frame in taken[size * self.fabric.global_rank :][:size]]
            yield taken, self.predictor.pipeline.batch(mine) if mine else None

    def _detect(self, inputs: Inputs | None) -> list[_Found]:
        # COCO's figures need the weak detections too.
        threshold = 0.0 if self.coco else self.threshold
        return self.predictor.listed(self.predictor.detect(inputs), threshold) if inputs else []

    def _kept(self, found: _Found) -> _Found:
        return [item for item in found if item["score"] >= self.threshold]

    def _save(self, name: str, image: np.ndarray, found: _Found) -> None:
        self._output.save_picture(self._drawn[name], self.predictor.draw(image, self._kept(found)))

    def _add_frame(self, add: Callable[[Frame], None], frame: Frame, found: _Found) -> None:
        add(frame._replace(image=np.asarray(self.predictor.draw(frame.image, found))))


class _Readable(Dataset[Any]):
    """The images by index, the same as inputs, and the errors of the others by index."""

    def __init__(self, paths: Sequence[Path], pipeline: Pipeline) -> None:
        self.paths, self.pipeline = paths, pipeline

    def __getitem__(self, indices: list[int]) -> tuple[Any, ...]:
        originals, problems = {}, {}
        for index in indices:
            try:
                originals[index] = read_image(self.paths[index], self.pipeline.pixel_range)
            except UserError as error:
                problems[index] = UserError(str(error))  # Without the traceback and its data.
        inputs = self.pipeline.batch(list(originals.values())) if originals else None
        return originals, inputs, problems
