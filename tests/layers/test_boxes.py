import torch
from torchvision.ops import box_convert, generalized_box_iou

from cauvis_lit.layers.boxes import overlaps


def test_giou_is_torchvisions():
    first, second = torch.rand(30, 4), torch.rand(20, 4)
    theirs = generalized_box_iou(*(box_convert(b, "cxcywh", "xyxy") for b in (first, second)))
    torch.testing.assert_close(overlaps(first[:, None], second)[1], theirs)


def test_giou_of_empty_boxes_has_a_finite_gradient():
    boxes = torch.zeros(1, 4, requires_grad=True)
    overlaps(boxes, torch.zeros(1, 4))[1].sum().backward()
    assert boxes.grad.isfinite().all()
