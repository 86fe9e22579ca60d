"""What was built, or what TensorRT would make of a file."""

from collections import defaultdict

from rich.console import Console
from rich.text import Text

from quant_bisect.commands.build import BuildCheck, BuildResult, wrapped
from quant_bisect.commands.conversion import Conversion
from quant_bisect.errors import listing
from quant_bisect.graph.shapes import spelled
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, percent, plain
from quant_bisect.targets.tensorrt_rules import Effect

_NAMES_SHOWN = 6


def show_build(console: Console, result: BuildResult) -> None:
    if result.conversion:
        _show_conversion(console, result.conversion)
    engine = result.engine
    runtime = f"{engine.backend.product} {engine.version}"
    gpus = f" on {listing(engine.compute_capabilities)}" if engine.compute_capabilities else ""
    run = "" if result.latencies_ms else " It has not been run."
    console.print(plain(f"Built {engine.path.name} ({engine.size / 1e6:.1f} MB).", "bold green"))
    console.print(plain(f"{runtime} loads it{gpus}.{run}"))
    for name, shapes in result.profile.items():
        least, usual, most = map(spelled, shapes)
        span = f"may be {least} to {most}; the engine is tuned for {usual}"
        console.print(plain(f"{name} {f'must be {usual}' if least == most else span}."))
    if result.quantized and result.layers:
        _show_layers(console, result)
    for name, milliseconds in result.latencies_ms.items():
        ratio = milliseconds / result.latencies_ms["engine"]
        console.print(f"{name:6} {milliseconds:9.3f} ms {ratio:6.2f}x")
    for notice in result.notices:
        terminal.show_notice(console, notice)


def _show_layers(console: Console, result: BuildResult) -> None:
    """The heaviest layers of each precision. The JSON has them all."""
    groups = defaultdict(list)
    for layer in sorted(result.layers, key=lambda x: (x.precision != "int8", -x.share)):
        groups[layer.precision, layer.reason].append(layer)
    for (precision, reason), layers in groups.items():
        title = f"Compiled as {precision.upper()}" if precision else "Not in the build log"
        size = f"{len(layers)} of {count(len(result.layers), 'weighted layer')}"
        work = f"{percent(sum(layer.share for layer in layers))} of the work"
        style = "bold" if precision == "int8" else "yellow"
        console.print(plain(f"{title}: {size}, {work}." + f" {reason}." * bool(reason), style))
        _show_names(console, [listing((layer.name for layer in layers), _NAMES_SHOWN)])
    if result.fused_attentions:
        console.print(f"Fused into one kernel each: {count(result.fused_attentions, 'attention')}.")


def _show_conversion(console: Console, conversion: Conversion) -> None:
    rows = {"as it was": conversion.before, "converted": conversion.after}
    scores = [(name, score, Text()) for name, score in rows.items() if score]
    console.print(plain(f"Converted it for TensorRT, as {conversion.output}."), soft_wrap=True)
    console.print()
    title = terminal.scored_on(conversion.held_out, conversion.in_sample)
    console.print(terminal.score_table(console, title, scores))
    console.print()
    if conversion.shortfalls:
        verdict = f"It is not healthy: {listing(conversion.shortfalls, 4)}. Run: {conversion.cure}"
        console.print(plain(verdict, "bold red"), soft_wrap=True)


def show_check(console: Console, result: BuildCheck) -> None:
    """Every node, and then a summary, which is what stays on the screen."""
    for finding in result.findings:
        console.print(plain(f"{finding.cause}:", "bold"))
        _show_names(console, list(finding.nodes))
        console.print()
    table = terminal.table("effect", "cause and remedy", "nodes", left=2)
    table.columns[1].no_wrap = False
    for finding in result.findings:
        style = "yellow" if finding.effect is Effect.NOT_INT8 else "red"
        advice = f"{finding.cause}. {finding.remedy}"
        table.add_row(Text(finding.effect, style), advice, f"{len(finding.nodes):,}")
    if result.findings:
        console.print(table, "")
    if result.passed:
        rest = "" if result.findings else ", with no layer left float"
        console.print(plain(f"TensorRT takes {result.model} as it is{rest}.", "bold green"))
    else:
        verdict = f"TensorRT would refuse {result.model}, or change its numbers."
        console.print(plain(verdict, "bold red"))


def _show_names(console: Console, names: list[str]) -> None:
    console.print(plain("\n".join(wrapped(names)), "dim"), soft_wrap=True)
