"""A device's dumps beside the float model and the simulation."""

from rich.console import Console

from quant_bisect.analysis.device import DeviceTensor
from quant_bisect.commands.trace import DeviceResult
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, glyph, plain

COLUMNS = ("tensor", "sim/float", "dev/float", "dev/sim", "step", "allowed")
_FIGURES_WIDTH = 62


def cells(row: DeviceTensor) -> tuple[str, ...]:
    """In the order of COLUMNS."""
    cosines = row.simulation_to_float, row.device_to_float, row.device_to_simulation
    errors = row.step_error, row.allowed_error
    return row.tensor, *(f"{x:.4f}" for x in cosines), *(f"{x:.1e}" for x in errors)


def verdict(result: DeviceResult) -> str:
    faults = [row for row in result.tensors if row.fault]
    if not faults:
        return (
            "No device fault: each tensor follows from those before it as in the simulation. "
            "What differs from the float model is quantization error."
        )
    first = faults[0]
    if first.op == "Input":
        return f"The device's input {first.tensor} is not the sample. Check how it is fed."
    place = result.tensors.index(first)
    origin = "the tensors before it" if place else "the sample, if that is what the device ran"
    others = f" {count(len(faults), 'tensor')} in all are marked." if faults[1:] else ""
    return (
        f"Device fault at {first.tensor} ({first.op}, in {first.block}): rounding does not explain "
        f"how far it is from what the simulation makes of {origin}.{others}"
    )


def show_device(console: Console, result: DeviceResult) -> None:
    title = f"The device's tensors in {result.folder}, {count(result.samples, 'sample')}"
    table, room = terminal.table(*COLUMNS, ""), max(8, console.width - _FIGURES_WIDTH)
    for row in result.tensors:
        name, *figures = cells(row)
        name = name if len(name) <= room else glyph(console, "…", "~") + name[1 - room :]
        mark = f"{glyph(console, '◀', '<')} fault" * row.fault
        table.add_row(plain(name), *figures, mark, style="bold red" * row.fault)
    console.print()
    console.print(plain(title, "bold"), end="\n\n")
    console.print(table)
    console.print()
    console.print(plain(verdict(result), "bold red" if result.first_fault else "bold green"))
