"""A row of a float32 matrix as one SIMD value in Numba, whose optimiser leaves short loops scalar.

Each function is a Numba intrinsic: it gives its signature, and the LLVM code for its body.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

_FLOAT = ir.FloatType()


class _Row(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Row{width}")


@register_model(_Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: _Row) -> None:
        super().__init__(manager, row, ir.VectorType(_FLOAT, row.width))


def _address(context: Any, builder: Any, signature: Any, args: Any, row: _Row) -> Any:
    """Of row `args[1]` in the contiguous array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    start = builder.gep(data, [builder.mul(args[1], args[1].type(row.width))])
    return builder.bitcast(start, context.get_value_type(row).as_pointer())


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, index: Any, width: Any) -> Any:
    """`matrix[index]`. The width must be a constant."""
    row = _Row(width.literal_value)

    def body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, row)
        return builder.load(address, typ=context.get_value_type(row), align=4)

    return row(matrix, types.intp, width), body


@intrinsic
def store(_: Any, matrix: Any, index: Any, row: Any) -> Any:
    """`matrix[index] = row`."""

    def body(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, row), align=4)

    return types.none(matrix, types.intp, row), body


@intrinsic
def add_scaled(_: Any, total: Any, scale: Any, row: Any) -> Any:
    """`total + scale * row`."""

    def body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scales = args[0].type(None)
        for lane in range(row.width):
            scales = builder.insert_element(scales, args[1], ir.IntType(32)(lane))
        product = builder.fmul(scales, args[2], flags=["contract"])
        return builder.fadd(args[0], product, flags=["contract"])

    return row(row, types.float32, row), body


@intrinsic
def dot(_: Any, first: Any, second: Any) -> Any:
    def body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, args[0].type])
        name = f"llvm.vector.reduce.fadd.v{first.width}f32"
        add_lanes = get_or_insert_function(builder.module, kind, name)
        return builder.call(add_lanes, [_FLOAT(0), builder.fmul(*args)], fastmath=["reassoc"])

    return types.float32(first, second), body
