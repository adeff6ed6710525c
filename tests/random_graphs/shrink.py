"""Cuts a failing case down, for as long as it fails in the same way."""

from dataclasses import replace

from onnx import helper

from preheat.compiler.frontend.onnx import read_model
from tests.random_graphs.case import Case
from tests.support.oracle import run_parsed


def shrink(case, fails):
    """Outputs move up the graph and inputs move down it, until no move keeps the fault."""
    values = _values(case)
    while smaller := next(filter(fails, _smaller(case, values)), None):
        case = smaller
    return case


def _smaller(case, values):
    graph = case.model.graph

    def variant(nodes=graph.node, calls=case.calls, outputs=graph.output):
        return Case.of(nodes, graph.initializer, calls, outputs, case.use_tf32)

    def declare(name):
        example = values[name][0]
        code = helper.np_dtype_to_tensor_dtype(example.dtype)
        return helper.make_tensor_value_info(name, code, [None] * example.ndim)

    outputs = [x.name for x in graph.output]
    for output in graph.output if len(outputs) > 1 else ():
        yield variant(outputs=[x for x in graph.output if x.name != output.name])
    inner = [x for x in graph.node if all(y in values and y not in outputs for y in x.output)]
    for node in reversed(inner):
        calls = [
            feeds | {name: values[name][number] for name in node.output}
            for number, feeds in enumerate(case.calls)
        ]
        yield variant([x for x in graph.node if x.output != node.output], calls)
    for node in inner:
        yield variant(outputs=[declare(node.output[0])])


def _values(case):
    """What each node gives in each call, for those that the oracle reaches."""
    model, found = read_model(case.model.SerializeToString()), {}
    interface = replace(model.interface, outputs=())
    for node in model.nodes:
        try:
            results = [run_parsed(model.part(interface, node.outputs), x) for x in case.calls]
        except Exception:  # noqa: BLE001 - it needs the host, or this is the fault itself
            continue
        found.update(zip(node.outputs, zip(*results, strict=True), strict=True))
    return found
