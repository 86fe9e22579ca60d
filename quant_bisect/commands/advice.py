"""What to do about a finding: in words, as a command, and as a list for other tools."""

import glob
from collections.abc import Iterable, Iterator, Sequence

from quant_bisect.analysis.diagnosis.findings import Cause, Fault
from quant_bisect.commands.subject import Subject
from quant_bisect.graph import ops
from quant_bisect.graph.model import Role
from quant_bisect.graph.pair import Pair

CURES = {
    Cause.ACTIVATION_OUTLIERS: "Leave these tensors float or 16-bit. Do not clip them.",
    Cause.SOFTMAX_UNDERFLOW: "Leave the Softmax outputs float or 16-bit.",
    Cause.MIXED_RANGES: "Leave the model float from the head's decode on.",
    Cause.MASK_CONSTANT: "Leave the masked scores float, or export with a fill of about -100.",
    Cause.CLIPPING: "Widen the range.",
    Cause.DATA_MISMATCH: "Calibrate on the data that the model will see.",
    Cause.WEIGHT_GRANULARITY: "Quantize these weights per channel, or leave them float.",
    Cause.DEGENERATE_PARAMETER: "Give it a usable scale, or leave it float.",
    Cause.GRAPH_MISMATCH: "Quantize the float model again, or restore what differs.",
    Cause.RUNTIME_MISMATCH: "Use 7-bit weights (reduce_range) or uint8 ones, or leave these float.",
    Cause.ACCUMULATED_ROUNDING: "Calibrate better, or use more bits.",
}


def curing_command(
    subject: Subject, fault: Fault, tensors: Sequence[str], blocks: Sequence[str]
) -> str:
    """New scales where those can cure it, and else a model made afresh."""
    if fault.cause is Cause.GRAPH_MISMATCH:
        return subject.command("trace", "--layers", blocks[0] if blocks else "all")
    if not fault.quantizers or (fault.cause is Cause.DATA_MISMATCH and len(tensors) > 3):
        return subject.command("recalibrate", "--layers", "all")
    scalable = all(q.role is Role.ACTIVATION and q.encoding.tunable for q in fault.quantizers)
    if scalable and fault.cause in (Cause.CLIPPING, Cause.DATA_MISMATCH):
        globs = ",".join(glob.escape(name).replace(",", "?") for name in tensors)
        return subject.command("recalibrate", f"--layers={globs}")
    return subject.command("fix", *["--portable"] * (fault.cause is Cause.RUNTIME_MISMATCH))


def nodes_to_exclude(pair: Pair, faults: Iterable[Fault]) -> Iterator[str]:
    """A quantizing tool leaves a tensor alone only if the nodes on both its sides are left out."""
    graph = pair.reference.graph
    for quantizer in (quantizer for fault in faults for quantizer in fault.quantizers):
        name = pair.float_name(quantizer)
        nodes = list(graph.readers.get(name, ()))
        while (node := graph.producer.get(name)) and name in graph.variables:
            nodes.append(node)
            name = node.inputs[0] if node.op in ops.CLAMPS else ""
        yield from (n.proto.name for n in nodes if n.proto.name and n not in graph.quantizer_of)
