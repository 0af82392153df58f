import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cauvis_lit
from cauvis_lit.inference import export, portable
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, assert_suits_tensorrt, read_json, scenes


@given(*[st.integers(1, 200)] * 4)
def test_the_graph_resizes_as_opencv_does(height, width, new_height, new_width):
    image = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    ours = (
        portable.resize(torch.tensor(image)[None], new_height, new_width)[0]
        .permute(1, 2, 0)
        .numpy()
    )
    # Equal on x86. Other processors' builds of OpenCV may round otherwise.
    assert np.abs(ours - cv2.resize(image, (new_width, new_height))).max() <= 1


def test_both_files_give_the_checkpoints_detections_at_any_size(trained, module, cli):
    cli("export", "--ckpt_path", trained / "best.ckpt", "--out=out")
    predictor, extra = cauvis_lit.load(trained / "best.ckpt"), {"classes.json": ""}
    program = torch.export.load("out/model.pt2", extra_files=extra)
    session = onnxruntime.InferenceSession("out/model.onnx")
    assert session.get_inputs()[0].shape == ["batch", "height", "width", 3]
    for text in (session.get_modelmeta().custom_metadata_map["classes"], extra["classes.json"]):
        assert json.loads(text) == read_json(Path("out/model.json"))["classes"] == predictor.classes
    assert read_json(Path("out/model.json"))["threshold"] == predictor.threshold
    assert_suits_tensorrt("out/model.onnx")
    assert "Scan" in {node.op_type for node in onnx.load("out/model.onnx").graph.node}
    assert not any("cauvis_lit" in str(node.target) for node in program.graph.nodes)
    for name in ("model.onnx", "model.pt2"):
        assert str(Path(portable.__file__).parent).encode() not in Path("out", name).read_bytes()

    Checkpoint.of(module.detector, Settings([str(TINY)]).as_dict(), Path("other.ckpt")).write()
    cli("export", "--ckpt_path=other.ckpt", "--out=out", "--format=pt2", error="has other weights")

    for images in (np.stack(scenes(5)), scenes(1)[0][None, :37].copy()):
        expected = predictor.detect(predictor.pipeline.batch(list(images)))
        for results in (
            session.run(None, {"images": images}),
            program.module()(torch.tensor(images)),
        ):
            torch.testing.assert_close(
                list(map(torch.as_tensor, results)), list(expected), atol=1e-2, rtol=0
            )


def test_half_precision_has_float16_weights_and_float32_boxes(trained, cli):
    best, options = trained / "best.ckpt", ("--half", "--format=onnx", "--data.tile_size=100")
    printed = cli("export", "--ckpt_path", best, "--out=out", *options).out
    assert "windows of 100 × 100" in printed
    assert_suits_tensorrt("out/model.fp16.onnx")
    images, graph = np.stack(scenes(2)), onnx.load("out/model.fp16.onnx").graph
    assert "Scan" not in {node.op_type for node in graph.node}
    stored = graph.initializer
    halves = sum(np.prod(t.dims) for t in stored if t.data_type == onnx.TensorProto.FLOAT16)
    assert halves > 0.7 * sum(np.prod(t.dims) for t in stored)
    session = onnxruntime.InferenceSession("out/model.fp16.onnx")
    expected = np.stack([result.scores for result in cauvis_lit.load(best)(images, 0)])
    boxes, scores, _ = session.run(None, {"images": images})
    assert boxes.dtype == scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected, rtol=0.03)


def test_an_export_that_differs_is_not_kept(trained, cli, monkeypatch):
    def blind(*_):
        return lambda images: [torch.zeros(len(images), 36, *more) for more in ([4], [], [])]

    monkeypatch.setattr(export, "trace", lambda *_: True)
    monkeypatch.setattr(export, "_write_program", blind)
    argv = "export", "--ckpt_path", trained / "best.ckpt", "--out=out", "--format=pt2"
    cv2.imwrite("b.png", scenes(1)[0])
    Path("a.heic").touch()
    assert "Skipped a.heic" in cli(*argv, "--source=.", error="model.pt2 is not kept: only").err
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("name", ["model.onnx", "model.json"])
def test_a_users_file_is_not_replaced(name, trained, cli):
    Path(name).write_text("mine")
    cli("export", "--ckpt_path", trained / "best.ckpt", "--out=.", error=name)
    assert Path(name).read_text() == "mine"
