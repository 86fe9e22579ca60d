"""The gate's verdict: in the terminal, as Markdown, and as JUnit XML."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from quant_bisect.analysis.gate.limits import Check
from quant_bisect.commands.gate import GateResult
from quant_bisect.metrics.objective import Distance
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, plain, printable

COLUMNS = ("", "check", "of", "value", "limit", "")


def headline(result: GateResult) -> str:
    subject, verdict = result.subject, "PASSED" if result.passed else "FAILED"
    samples = count(result.samples, "sample")
    return f"{verdict}: {subject.quantized.name} against {subject.model.name}, {samples}"


def cells(check: Check) -> tuple[str, ...]:
    """In the order of COLUMNS."""
    limit = f"{'<=' if check.at_most else '>='} {check.limit:.4g}"
    return (
        "ok" if check.passed else "FAIL",
        check.name,
        check.subject,
        f"{check.value:.4g}",
        limit,
        check.detail,
    )


def remarks(result: GateResult) -> Iterator[str]:
    if task := result.task:
        yield (
            f"On {count(task.samples, 'sample')}, {task.name} is {task.value:.1f}, and "
            f"{task.float_model:.1f} for the float model. Points lost, with their 95% interval: "
            f"{terminal.points(task.drop, task.drop_interval)}."
        )
    if result.objective in (Distance.MSE, Distance.KL):
        yield f"The mean {result.objective.upper()} is {result.loss:.4g}."
    if result.damage_starts:
        new = any(check.subject == "baseline" for check in result.failures)
        yield f"The {'new ' * new}damage starts at {result.damage_starts}."
    if result.changed_models:
        yield f"Changed since the baseline: the {' and the '.join(result.changed_models)} model."
    if result.changed_environment:
        alone = (
            ""
            if result.changed_models
            else " The models are the same, so any change comes from that."
        )
        changes = "; ".join(result.changed_environment)
        yield f"The environment differs from the baseline's: {changes}.{alone}"
    if result.left_out:
        yield f"Left out {count(result.left_out, 'sample')} that the model was fitted on."
    if result.saved_baseline:
        yield f"Saved the baseline {result.saved_baseline}."
    yield from result.notices


def show_gate(console: Console, result: GateResult) -> None:
    table = terminal.table(*COLUMNS, left=3)
    for place in (1, 2, 5):
        table.columns[place].no_wrap, table.columns[place].overflow = False, "fold"
    for check in result.checks:
        mark, *rest, detail = cells(check)
        style = "" if check.passed else "bold"
        table.add_row(
            Text(mark, "green" if check.passed else "red"),
            *map(plain, rest),
            plain(detail, "dim"),
            style=style,
        )
    console.print(table)
    console.print()
    console.print(plain(headline(result), "bold green" if result.passed else "bold red"))
    for remark in remarks(result):
        console.print(plain(remark))


def summary(result: GateResult) -> str:
    lines = [headline(result), *map(_sentence, result.failures), *remarks(result)]
    return printable("\n".join([*lines, f"Next: {result.next_command}"]))


def to_markdown(result: GateResult) -> str:
    def row(parts: tuple[str, ...]) -> str:
        return f"| {' | '.join(map(_escaped, parts))} |"

    command = printable(result.next_command)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    table = [row(COLUMNS), "|---" * len(COLUMNS) + "|", *(row(cells(c)) for c in result.checks)]
    parts = [f"### qbisect gate {_escaped(headline(result))}", "\n".join(table)]
    parts += [*map(_escaped, remarks(result)), f"{fence}sh\n{command}\n{fence}"]
    return "\n\n".join(parts) + "\n"


def to_junit(result: GateResult) -> str:
    counts = {
        "tests": str(len(result.checks)),
        "failures": str(len(result.failures)),
        "errors": "0",
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(
        root, "testsuite", counts, name=printable(f"qbisect gate {result.subject.quantized.name}")
    )
    for check in result.checks:
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(check.subject), name=check.name
        )
        if not check.passed:
            ElementTree.SubElement(
                case, "failure", message=printable(_sentence(check))
            ).text = summary(result)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _sentence(check: Check) -> str:
    _, name, subject, value, limit, detail = cells(check)
    return f"{subject}: {name} is {value}, and must be {limit}" + f" ({detail})" * bool(detail)


def _escaped(text: str) -> str:
    """No markup, HTML, link, mention or table border survives."""
    text = re.sub(
        r"[\\`*_\[\]|~#$!]|(?<=www)\.|:(?=\S)", lambda found: f"\\{found[0]}", printable(text)
    )
    entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "&#64;", "\n": " "}
    return text.translate(str.maketrans(entities))
