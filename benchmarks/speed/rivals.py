"""The processes with which each peer does a command's job, on the same samples."""

import sys
from pathlib import Path

RIVALS = {
    "trace": ["Polygraphy-all", "qdq_loss_debug"],
    "diagnose": ["onnxsim"],
    "fix": ["NNCF"],
    "quantize": ["onnxruntime"],
    "gate": ["Polygraphy"],
}
LOADER = """import numpy, pathlib
def load_data():
    return (dict(numpy.load(file)) for file in sorted(pathlib.Path({folder!r}).iterdir()))
"""
SWEEP = """
import sys, onnx, onnxsim, loader
onnxsim.analyze_activation_sensitivity(onnx.load(sys.argv[1]), [*loader.load_data()], groups="node")
"""
DEBUGGER = """
import sys, loader
from onnxruntime.quantization import qdq_loss_debug as debug
def collect(model):
    debug.modify_model_output_intermediate_tensors(model, "probed.onnx", sys.argv[3:])
    return debug.collect_activations("probed.onnx", loader.load_data())
exact, rounded = map(collect, sys.argv[1:3])
debug.compute_activation_error(debug.create_activation_matching(rounded, exact))
"""


def steps(name, subject, python, tensors, scratch):
    """`tensors` are those that our trace compared. The debugger takes operators instead."""
    (scratch / "loader.py").write_text(LOADER.format(folder=str(subject.data)))
    if name.startswith("Polygraphy"):
        return polygraphy(subject, ["--onnx-outputs", *tensors] if tensors else [])
    block_end = "Add" if subject.cnn else "LayerNormalization"
    quantizer, files = [python, "-m", "benchmarks.peers"], [subject.model, subject.data]
    step = {
        "qdq_loss_debug": [python, "-c", DEBUGGER, subject.model, subject.twin, block_end],
        "onnxsim": [python, "-c", SWEEP, subject.model],
        "NNCF": [*quantizer, "nncf", *files, "nncf.onnx", *["--cnn"] * subject.cnn],
        "onnxruntime": [*quantizer, "ort", *files, subject.twin],
    }
    return [step[name]]


def polygraphy(subject, probes):
    run = [Path(sys.executable).with_name("polygraphy"), "run"]
    common = ["--onnxrt", *probes, "--data-loader-script", "loader.py"]
    compare = ["--load-outputs", "outputs.json", "--compare", "cosine_similarity"]
    return [
        [*run, subject.model, *common, "--save-outputs", "outputs.json"],
        [*run, subject.twin, *common, *compare],
    ]
