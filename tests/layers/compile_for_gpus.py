"""Compiles the Triton kernels without a GPU, and prints what each needs of one as JSON."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)

import triton
from triton.backends.compiler import GPUTarget

from cauvis_lit.layers.sampling import cuda


def resources(kernel, architecture, values, exact=False):
    """At the published sizes, with the alignment that a launch would find."""
    constants = cuda.constants(dim=32, levels=4, points=4)
    types = dict.fromkeys(("values", "output", "grad"), f"*{values}")
    types |= dict.fromkeys(("cells", "queries", "heads"), "i32") | {"sizes": "*i32"}
    if exact:
        types["grad_values"] = "*i64"
    elif "unit" in kernel.arg_names:
        constants["unit"] = None
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    pointers = [number for number, kind in enumerate(signature.values()) if kind[0] == "*"]
    aligned = {(number,): [["tt.divisibility", 16]] for number in pointers}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", architecture, 32),
        options=cuda.OPTIONS,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
        usage = subprocess.check_output(command, cwd=folder, text=True)
    registers, stack, local = map(
        int, re.search(r"REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", usage).groups()
    )
    return {
        "kernel": kernel.__name__,
        "architecture": architecture,
        "values": values,
        "deterministic": exact,
        "registers": registers,
        "spilled_bytes": stack + local,
    }


if __name__ == "__main__":
    targets = [(75, "fp16"), (80, "bf16"), (90, "bf16")]
    if "--all" in sys.argv:
        targets = [(sm, kind) for sm in (75, 80, 90) for kind in ("fp16", "bf16", "fp32")]
    for target in targets:
        print(json.dumps(resources(cuda.forward_kernel, *target)))
        print(json.dumps(resources(cuda.backward_kernel, *target)))
        if "--all" in sys.argv or target == targets[-1]:
            print(json.dumps(resources(cuda.backward_kernel, *target, exact=True)))
