"""CUDA graphs on a CPU, under PyTorch's own `make_graphed_callables`.

As in a real graph, a replay runs the captured operators on the captured memory, and no Python.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import MagicMock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _unversioned(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, values)


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self, **_):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, *_unversioned((args, kwargs or {}, result))))
        return result

    def replay(self):
        Graph.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, result in self.calls:
                new = tree_leaves(function(*args, **kwargs))
                for old, value in zip(tree_leaves(result), new, strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != value.data_ptr():
                        old.copy_(value)


@contextmanager
def _capture(graph, **_):
    with graph:
        yield


def install(monkeypatch):
    monkeypatch.setattr(Graph, "replays", 0)
    fakes = {"CUDAGraph": Graph, "graph": _capture, "Stream": MagicMock(), "synchronize": int}
    for name, fake in (fakes | {"stream": nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", int)
