"""Only `pytest -m gpu` sees a GPU, so that all other tests do the same on every machine.

This is a plugin, since it must act before torch and Triton are imported.
"""

import os


def pytest_load_initial_conftests(early_config):
    if early_config.known_args_namespace.markexpr != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", TRITON_INTERPRET="1")
