"""The demo, told as the commands that a user would type."""

import shlex

from rich.console import Console
from rich.text import Text

from quant_bisect.commands.demo import FAULTY_LAYER, LAYERS, DemoResult
from quant_bisect.commands.subject import path_argument
from quant_bisect.report.build import show_build
from quant_bisect.report.diagnose import show_diagnosis
from quant_bisect.report.fix import show_fix
from quant_bisect.report.gate import show_gate
from quant_bisect.report.recalibrate import show_recalibration
from quant_bisect.report.terminal import show_next
from quant_bisect.report.trace import show_trace


def show_demo(console: Console, result: DemoResult) -> None:
    def chapter(story: str, command: str) -> None:
        console.print(f"\n{story}\n")
        console.print(Text(f"$ qbisect {command}", "bold cyan"))

    console.print(
        f"A transformer of {LAYERS} layers was quantized to INT8, with two bad ranges planted."
    )
    chapter("1. Where does it break?", "trace model.onnx")
    show_trace(console, result.broken)
    chapter("2. Which quantizers, and why?", "diagnose")
    show_diagnosis(console, result.diagnosis, advice=False)
    chapter("3. Fit that layer's scales again.", f"recalibrate --layers {FAULTY_LAYER}")
    show_recalibration(console, result.repair)
    chapter("4. Or make the best model for a target afresh.", "fix --target tensorrt")
    show_fix(console, result.fixed)
    chapter("5. Is it fit to merge?", "gate model.onnx model.fixed.onnx")
    show_gate(console, result.gate)
    chapter("6. Build a TensorRT engine.", "build model.fixed.onnx")
    if result.engine:
        show_build(console, result.engine)
    else:
        console.print("Skipped. `pip install tensorrt-rtx` builds engines without a GPU.")
    console.print()
    if result.folder:
        show_next(
            console, f"cd {shlex.quote(path_argument(result.folder))} && qbisect trace model.onnx"
        )
    else:
        show_next(console, "qbisect demo -o demo", ", to keep the files and type these yourself")
