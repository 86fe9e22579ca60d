"""What was built."""

from rich.console import Console

from quant_bisect.commands.build import BuildResult
from quant_bisect.report import terminal
from quant_bisect.report.terminal import plain


def show_build(console: Console, result: BuildResult) -> None:
    engine = result.engine
    runtime = f"{engine.backend.product} {engine.version}"
    console.print(plain(f"Built {engine.path.name} ({engine.size / 1e6:.1f} MB).", "bold green"))
    console.print(plain(f"{runtime} loads it. It has not been run."))
    for name, shapes in result.profile.items():
        least, usual, most = ("x".join(map(str, shape)) for shape in shapes)
        console.print(plain(f"{name} may be {least} to {most}; the engine is tuned for {usual}."))
    if not result.quantized:
        terminal.show_notice(console, f"{result.model} is not quantized, so nor is the engine.")
