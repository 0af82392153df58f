"""Running a predictor over image and video files, and writing the results into a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from signal import Signals
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from cauvis_lit.data.images import read_image
from cauvis_lit.data.sampler import cut
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.data.video import Frame, Video
from cauvis_lit.distributed.collectives import from_each_rank, largest_over_ranks
from cauvis_lit.distributed.signals import watch
from cauvis_lit.errors import Stopped, UserError
from cauvis_lit.inference.coco_results import CocoResults
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.inference.results import Detection, Result
from cauvis_lit.inference.sources import drawn_name, is_video
from cauvis_lit.structures import Inputs
from cauvis_lit.utils.background import background, prefetch
from cauvis_lit.utils.console import err, out, progress_bar
from cauvis_lit.utils.outputs import JsonList, OutputFolder
from cauvis_lit.visualization.video_writer import writing_video

_DETECTIONS, _COCO_RESULTS = "detections.json", "coco_results.json"


@dataclass
class Prediction:
    """Ranks take batches in turn, so that rank 0 can write each result in order as it arrives."""

    predictor: Predictor
    folder: Path
    draw: bool = True
    coco: CocoResults | None = None

    def run(self, files: dict[str, Path]) -> None:
        """A bad file does not stop the others: its error is reported at the end."""
        self._fabric, self._output = self.predictor.fabric, OutputFolder(self.folder, "predict")
        self._threshold = self.predictor.threshold
        self._drawn = {name: drawn_name(name, files) for name in files if self.draw}
        self._file_errors, self._signal, self._count = list[UserError](), 0, 0
        if self._fabric.is_global_zero:
            self._claim_outputs(files)
        self._fabric.barrier()
        watch.unsaved = True
        self._predict_all(files)
        self._fabric.barrier()
        for error in self._file_errors if self._fabric.is_global_zero else ():
            if error is self._file_errors[-1] and not self._signal:
                raise error
            err.print(f"error: {error}")
        if self._signal:
            message = f"Stopped by {Signals(self._signal).name}. The results so far are kept."
            raise Stopped(message, 128 + self._signal)

    def _claim_outputs(self, files: dict[str, Path]) -> None:
        sources = {path.resolve() for path in files.values()}
        for path in (self.folder / name for name in self._drawn.values()):
            if path.resolve() in sources:
                kind = "video" if is_video(path) else "image"
                raise UserError(f"{path}: --out would replace this {kind} with its drawn copy")
        lists = [_DETECTIONS, _COCO_RESULTS] if self.coco else [_DETECTIONS]
        self._output.claim([*self._drawn.values(), *lists])

    def _predict_all(self, files: dict[str, Path]) -> None:
        images = {name: path for name, path in files.items() if not is_video(path)}
        fatal = None
        with (
            progress_bar(self._fabric.is_global_zero) as self._bar,
            JsonList(self._output, _DETECTIONS) as self._detections,
            JsonList(self._output, _COCO_RESULTS) as self._coco_results,
        ):
            try:
                if images:
                    self._predict_images(images)
                for name, path in files.items():
                    if name not in images and not self._signal:
                        self._predict_video(name, path)
            except UserError as error:  # Raised below, after the results so far are saved.
                fatal = error
        if self._count:
            kinds = "image(s)" if len(images) == len(files) else "image(s) and frames"
            found = f"{self._detections.count:,} detection(s) in {self._count:,} {kinds}"
            out.print(
                f"{found}, at a threshold of {self._threshold:g}: {self.folder / _DETECTIONS}"
            )
        if fatal:
            raise fatal

    def _predict_images(self, files: dict[str, Path]) -> None:
        names, fabric, data = list(files), self._fabric, self.predictor.data
        batches = cut(list(range(len(names))), data.device_batch_size)
        plan = batches[fabric.global_rank :: fabric.world_size]
        loader = data.loader(_ImageFiles(list(files.values()), data.pipeline), plan, fabric)
        # All ranks exchange results in every round, so one without a batch gets an empty one.
        padded: Iterator[Any] = chain(loader, repeat(({}, None, {})))
        task = self._bar.add_task("images", total=len(names))
        with background(max(1, loader.num_workers)) as submit:
            for images, inputs, results in islice(padded, -(-len(batches) // fabric.world_size)):
                for index, detections in zip(images, self._detect(inputs), strict=True):
                    results[index] = detections
                    if self.draw:
                        submit(self._save_image, names[index], images[index], detections)
                for index, result in sorted(chain(*from_each_rank(list(results.items())))):
                    self._bar.advance(task)
                    if isinstance(result, UserError):
                        self._file_errors.append(result)
                    else:
                        self._record(result, image=names[index])
                if self._should_stop():
                    break

    def _predict_video(self, name: str, path: Path) -> None:
        """Every rank decodes all frames and runs the model on its share. Rank 0 draws them all."""
        try:
            video = Video(path, self.predictor.pipeline.pixel_range)
        except UserError as error:
            self._file_errors.append(error)
            return
        task = self._bar.add_task("seconds", total=round(video.seconds) or None)
        number, add_frame = 0, None
        with ExitStack() as writer:
            with background(1) as submit:
                for frames, inputs in prefetch(self._frame_batches(video)):
                    if self.draw and self._fabric.is_global_zero and not add_frame:
                        opened = writing_video(self._output, self._drawn[name], video.rate)
                        add_frame = writer.enter_context(opened)
                    results = chain(*from_each_rank(self._detect(inputs)))
                    for frame, detections in zip(frames, results, strict=True):
                        if add_frame:
                            submit(self._save_frame, add_frame, frame, detections)
                        self._record(
                            detections, image=name, frame=number, time=round(frame.time, 6)
                        )
                        number += 1
                    self._bar.update(task, completed=frames[-1].time)
                    if self._should_stop():
                        break
            try:
                writer.close()
            except UserError as error:
                self._file_errors.append(error)
        self._bar.remove_task(task)
        if video.problem:
            self._file_errors.append(video.problem)

    def _frame_batches(self, video: Video) -> Iterator[tuple[list[Frame], Inputs | None]]:
        """The next frames of all ranks together, and this rank's share of them as inputs."""
        decoded, size = video.frames(), self.predictor.data.device_batch_size
        while frames := list(islice(decoded, size * self._fabric.world_size)):
            images = [frame.image for frame in frames[size * self._fabric.global_rank :][:size]]
            yield frames, self.predictor.pipeline.batch(images) if images else None

    def _should_stop(self) -> bool:
        """Whether any rank has received a signal. All ranks must ask after the same batch."""
        [self._signal] = largest_over_ranks([watch.signal], self._fabric.device)
        return bool(self._signal)

    def _detect(self, inputs: Inputs | None) -> list[Result]:
        threshold = 0.0 if self.coco else self._threshold  # COCO's AP needs the low scores too.
        return self.predictor.results_of(inputs, threshold) if inputs else []

    def _record(self, detections: list[Detection], **source: Any) -> None:
        if self._fabric.is_global_zero:
            self._count += 1
            self._detections.extend(source | d for d in detections if d["score"] >= self._threshold)
            if self.coco:
                self._coco_results.extend(self.coco.rows(source["image"], detections))

    def _save_image(self, name: str, image: np.ndarray, detections: list[Detection]) -> None:
        shown = [item for item in detections if item["score"] >= self._threshold]
        self._output.save_picture(self._drawn[name], self.predictor.draw(image, shown))

    def _save_frame(self, add: Callable[..., None], frame: Frame, shown: list[Detection]) -> None:
        add(frame._replace(image=np.asarray(self.predictor.draw(frame.image, shown))))


@dataclass
class _ImageFiles(Dataset[Any]):
    """A batch is the readable images by index, those as inputs, and the others' errors by index."""

    paths: Sequence[Path]
    pipeline: Pipeline

    def __getitem__(self, indices: list[int]) -> tuple[Any, ...]:
        images, errors = {}, {}
        for index in indices:
            try:
                images[index] = read_image(self.paths[index], self.pipeline.pixel_range)
            except UserError as error:
                errors[index] = UserError(str(error))  # Its traceback would keep the data alive.
        return images, self.pipeline.batch(list(images.values())) if images else None, errors
