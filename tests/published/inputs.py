"""The seeded weights, images and boxes that both sides of the recorded comparison were given."""

import zlib

import numpy as np
import torch

SIZE = 160  # 100 tokens: at a power of two, the Fourier branch of tied prompts is zero.
STEPS = 20
ORIGINAL = (360, 640)  # Height and width, for detections.


def normal(name, shape):
    # NumPy keeps this legacy generator's numbers the same in every release.
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(random.standard_normal(shape), dtype=torch.float32)


def weights(shapes, tied):
    """A state dict under MMDetection's names, in which no branch is zero."""
    state = {}
    for name, shape in shapes.items():
        noise = normal(name, shape)
        if name.endswith("cauvis.prompt"):
            state[name] = noise[:1].expand(shape).clone() if tied else noise
        elif not shape:
            state[name] = 0.01 * noise + (1.0 if "delta" in name else 0.1)
        elif len(shape) > 1:
            state[name] = 0.7 * noise / np.prod(shape[1:]) ** 0.5
        elif "sampling_offsets" in name:
            state[name] = 2 * noise
        elif "cls_branches" in name:
            state[name] = 0.1 * noise - 3
        else:
            state[name] = 0.1 * noise + (0.0 if name.endswith("bias") else 1.0)
    return state


def batch(number):
    """Two images of RGB bytes, their normalised xyxy boxes, and their labels."""
    random = np.random.RandomState(number)
    coarse = random.randint(0, 200, (2, 3, SIZE // 8, SIZE // 8)).repeat(8, 2).repeat(8, 3)
    images = torch.tensor(coarse + random.randint(0, 56, coarse.shape), dtype=torch.uint8)
    boxes, labels = [], []
    for count in (3 + number % 5, 7 * number % 11):  # In some batches, an image has no boxes.
        corners = random.uniform(0, 0.7, (count, 2))
        far = corners + random.uniform(0.02, 0.3, (count, 2))
        boxes.append(torch.tensor(np.hstack([corners, far]), dtype=torch.float32))
        labels.append(torch.tensor(random.randint(0, 7, count), dtype=torch.long))
    return images, boxes, labels


def sketch(tensor):
    """A tensor's norm, and its product with a seeded one, which shows a change of direction."""
    flat = tensor.detach().flatten().double()
    return [flat.norm().item(), (flat @ normal("probe", flat.shape).double()).item()]


def detection_case(seed, images=12, classes=3):
    """Rows of image, label, x1, y1, x2, y2 and then difficult, or score."""
    random = np.random.RandomState(seed)
    truth, found = [], []
    for image in range(images):
        for _ in range(random.randint(0, 7)):
            corner = random.randint(0, 60, 2)
            box, label = np.r_[corner, corner + random.randint(4, 60, 2)], random.randint(classes)
            truth.append([image, label, *box, random.rand() < 0.2])
            for _ in range(random.randint(0, 4)):
                near = np.sort((box + random.normal(0, 3, 4)).reshape(2, 2), 0).flatten()
                found.append([image, label, *near, random.rand()])
        for _ in range(random.randint(0, 6)):
            stray = np.sort(random.uniform(0, 120, (2, 2)), 0).flatten()
            found.append([image, random.randint(classes), *stray, 0.6 * random.rand()])
    return np.float32(truth).reshape(-1, 7), np.float32(found).reshape(-1, 7)
