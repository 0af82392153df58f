"""Making an ONNX model take a batch's images in turn.

ONNX Runtime applies each operator to the whole batch before it starts the next. On a CPU a batch's
activations then outgrow the cache, and each image takes longer than in a call of its own.
"""

from onnxscript import ir


def scan_over_images(model: ir.Model) -> None:
    """Change the model in place. Its graph becomes the body of a `Scan` over the batch."""
    body, tape = model.graph, ir.tape.Tape()
    images, *outputs = (
        ir.Value(name=value.name, type=value.type, shape=value.shape and value.shape.copy())
        for value in (*body.inputs, *body.outputs)
    )
    for value in (*body.inputs, *body.outputs):
        value.name = f"{value.name}_of_one"
    for value in (*body.inputs, *(value for node in body for value in node.outputs)):
        if value.shape:
            value.shape = ir.Shape(1 if str(size) == "batch" else size for size in value.shape)
    body.inputs[0].type = ir.TensorType(ir.DataType.FLOAT)

    axis = tape.op("Constant", [], {"value_ints": [1]})
    batches = tape.op("Unsqueeze", [tape.op("Cast", [images], {"to": ir.DataType.FLOAT}), axis])
    attributes = {"body": body, "num_scan_inputs": 1}
    stacked = tape.op_multi_out("Scan", [batches], attributes, num_outputs=len(outputs))  # type: ignore[arg-type]
    for value, output in zip(stacked, outputs, strict=True):
        tape.op("Squeeze", [value, axis], output=output)
    for number, value in enumerate(v for node in tape.nodes[:4] for v in node.outputs):
        value.name = f"scan_{number}"  # The default names would repeat those of the body.
    model.graph = ir.Graph(
        [images], outputs, nodes=tape.nodes, opset_imports=body.opset_imports, name="each_image"
    )
