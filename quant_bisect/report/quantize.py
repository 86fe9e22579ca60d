"""What `quantize` made."""

from rich.console import Console
from rich.text import Text

from quant_bisect.commands.quantize import QuantizeResult
from quant_bisect.errors import listing
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, plain


def show_quantization(console: Console, result: QuantizeResult) -> None:
    scheme = result.scheme
    samples = terminal.scored_on(result.held_out, result.in_sample)
    console.print(plain(f"{result.subject.model.name}, {samples}", "bold"))
    console.print()
    console.print(terminal.score_table(console, "", [(str(scheme), result.score, Text())]))
    terminal.show_task(console, [(str(scheme), result.score)])
    console.print()
    method = "the paper's ESC" if result.preset else result.calibrator.value
    console.print(
        f"{count(result.quantizers, 'quantizer')} on {scheme.tensors} tensors, "
        f"{'symmetric' if scheme.symmetric else 'asymmetric'}, with "
        f"{'per-channel' if scheme.per_channel else 'per-tensor'} weights. "
        f"Calibrated on {count(result.fitted, 'sample')} by {listing([method, *result.additions])}."
    )
    if result.shortfalls:
        console.print(Text(f"It is not healthy: {listing(result.shortfalls, 4)}.", "bold red"))
    for notice in result.notices:
        terminal.show_notice(console, notice)
    console.print(plain(f"Saved {result.output}"), soft_wrap=True)
