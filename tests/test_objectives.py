import json
import shlex
from itertools import combinations, groupby
from pathlib import Path

import numpy as np
import onnx
import pytest

from fixtures import mutations, small
from quant_bisect import InputError, diagnose, gate, recalibrate
from quant_bisect.commands.criterion import Criterion
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.metrics.classes import TopOne
from quant_bisect.metrics.objective import Distance, Layout, Objective
from quant_bisect.metrics.task import Head, MarkBook, Reference
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Answers
from quant_bisect.runtime.sessions import Runtime
from tests import oracle

TOKENS = ["<pad>", "|", "a", "b", "c"]


def outputs(path, feeds):
    return np.concatenate([oracle.run(path, feed)["logits"] for feed in feeds])


def spelled(logits):
    text = "".join(TOKENS[index] for index, _ in groupby(logits.argmax(-1)) if index)
    return " ".join(text.replace("|", " ").split())


def edits(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def error_rate(units):
    def rate(logits, labels):
        pairs = [(units(t.lower()), units(spelled(x))) for t, x in zip(labels, logits, strict=True)]
        return sum(edits(*pair) for pair in pairs) / sum(len(said) for said, _ in pairs)

    return rate


def mean_precision(scores, labels):
    def precision(c):
        return np.mean([(labels[scores[:, c] >= s] == c).mean() for s in scores[labels == c, c]])

    return np.mean([precision(c) for c in set(labels)])


def rates(vectors, labels):
    """Misses and false alarms at every threshold, the strictest first."""
    pairs = list(combinations(range(len(labels)), 2))
    scores = np.array([oracle.cosines(vectors[i], vectors[j]) for i, j in pairs]).round(7)
    same = np.array([labels[i] == labels[j] for i, j in pairs])
    cuts = [np.inf, *sorted(set(scores), reverse=True)]
    return np.array([[(scores[same] < t).mean(), (scores[~same] >= t).mean()] for t in cuts])


BRUTE_FORCE = {
    "accuracy": lambda logits, labels: (logits.argmax(-1) == labels).mean(),
    "map": mean_precision,
    "eer": lambda *data: rates(*data).max(axis=1).min(),
    "mindcf": lambda *data: (rates(*data) @ [1, 99]).min(),
    "wer": error_rate(str.split),
    "cer": error_rate(list),
}


@pytest.fixture
def task(quantized):
    """A pair with one range far too wide, and labels that the float model mostly gets right."""

    def make(objective, samples=32):
        speech = objective in ("wer", "cer")
        net = small.Builder(0)
        hidden = net.linear(net.input("x", [1, 20, 8] if speech else [1, 8]), 8, 16)
        name = hidden.name
        files = quantized(net.finish(logits=net.linear(hidden, 16, 5)), samples=samples)
        files.edit_twin(mutations.rescale, name, 120)
        exact = outputs(files.model, files.feeds)
        noisy = exact + 0.1 * np.random.default_rng(0).standard_normal(exact.shape)
        labels = np.array([spelled(x).upper() for x in noisy]) if speech else noisy.argmax(-1)
        Path("labels.tsv").write_text("".join(f"{label}\n" for label in labels))
        Path("tokens.txt").write_text("\n".join(TOKENS))
        options = {"objective": objective, "labels": "labels.tsv", "vocabulary": "tokens.txt"}
        return files, labels, options

    return make


@pytest.mark.parametrize("objective", BRUTE_FORCE)
def test_the_gate_and_the_evaluator_equal_brute_force(objective, task):
    files, labels, options = task(objective)
    exact, twin = (
        100 * BRUTE_FORCE[objective](outputs(path, files.feeds), labels)
        for path in (files.model, files.twin)
    )
    result = gate(files.model, **options)
    score = result.task
    assert (score.float_model, score.value) == pytest.approx((exact, twin), abs=0.05)
    sign = 1 if objective in ("accuracy", "map") else -1
    assert score.drop == pytest.approx(sign * (exact - twin), abs=0.1)
    assert score.drop_interval[0] < score.drop < score.drop_interval[1]
    assert [check.value for check in result.checks if check.subject == "model"] == [
        pytest.approx(score.drop)
    ]

    pair, criterion = pair_up(read(files.model), read(files.twin)), Criterion.of(**options)
    with Runtime() as runtime:
        feeds = criterion.samples("model.data.npz", pair.twin.inputs)
        cases = list(Answers(runtime, pair).cases(feeds))
        losses = Evaluator(runtime, pair, criterion.objective(pair)).losses([UNCHANGED] * 3, cases)
    assert losses.shape == (3, 32)
    assert 100 * losses.mean(axis=1) == pytest.approx([score.drop] * 3, abs=1e-3)


@pytest.mark.parametrize("objective", ["mse", "kl"])
def test_distances_equal_their_formulas(objective, task):
    files, *_ = task("wer")
    a, b = (outputs(path, files.feeds).astype(float) for path in (files.model, files.twin))
    p, q = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (a, b))
    expected = ((a - b) ** 2).mean() if objective == "mse" else (p * np.log(p / q)).sum(-1).mean()
    result = gate(files.model, objective=objective, save_baseline="base.json")
    assert result.loss == pytest.approx(expected, rel=1e-4)
    if objective == "kl":
        assert Layout().divergence(p, q, None) == pytest.approx(expected)
    with pytest.raises(InputError, match="--objective"):
        gate(files.model, baseline="base.json")
    repaired = recalibrate(files.model, objective=objective, evaluations=0)
    assert repaired.saved.loss < repaired.stages[0].loss / 50


@pytest.mark.parametrize("distance", Distance)
def test_a_failed_run_is_the_worst(distance):
    reference = Reference([np.float32([[1, 2, -np.inf]])])
    runs = ([[1, 2, -np.inf]], [[2, 1, -np.inf]], [[np.nan] * 3])
    same, wrong, failed = (
        Objective([Layout()], distance).loss(reference, [np.float32(run)]) for run in runs
    )
    assert 0 == same < wrong < failed < np.inf


def test_the_distance_breaks_ties_and_no_more():
    objective = Objective([Layout()], metric=TopOne(Head("y", 0, -1)), by_task=True)
    reference = Reference([np.float32([[1, 0.99]])], label=np.array([0]))
    runs = ([[1, 0.9]], [[9, -9]], [[0.99, 1]])
    judged = [[objective.judge(reference, [np.float32(run)])] for run in runs]
    near, far, wrong = objective.losses([reference], judged).total[:, 0]
    assert 0 < near < far < 1e-5 < 0.99 < wrong


def test_the_interval_is_paired_and_covers_the_truth():
    rng, covered = np.random.default_rng(0), []
    for seed in range(60):
        book = MarkBook(TopOne(Head("y", 0, -1)))
        for wrong, hurt in rng.random((200, 2)) < [0.5, 0.2]:
            book.add([(wrong, 1), (wrong or hurt, 1)])
        (score,) = book.scores(seed)
        low, high = score.drop_interval
        covered.append(low <= 10 <= high)
        assert high - low < 12  # Unpaired, it would be 19.
    assert book.scores(seed) == [score]
    assert np.mean(covered) > 0.85


def test_a_model_that_scores_trials_itself():
    net = small.Builder(0)
    onnx.save(net.finish(y=net.op("Neg", net.input("x", [1, 1]))), "m.onnx")
    data = {
        "x": -np.float32([[1], [2], [3], [4], [5], [6]]),
        "labels": np.array([0, 0, 1, 0, 1, 1]),
    }
    assert gate("m.onnx", "m.onnx", data=data, objective="eer").task.value == pytest.approx(100 / 3)


@pytest.mark.parametrize("objective", ["accuracy", "wer", "eer"])
def test_recalibration_regains_the_metric(objective, task, cli):
    files, _, options = task(objective, samples=96)
    flags = [f"--{name}={value}" for name, value in options.items()]
    shown = cli("recalibrate", files.model, *flags, "--evaluations=12", "--json=r.json").out
    result = json.loads(Path("r.json").read_text())
    before, *_, after = (stage["task"] for stage in result["stages"] if stage["kept"])
    assert after["gain"] == pytest.approx(before["drop"] - after["drop"])
    assert after["gain"] > before["drop"] / 2 > 0
    assert "regained" in shown
    assert gate(files.model, result["output"], **options).task.value == pytest.approx(
        after["value"]
    )
    assert "--labels labels.tsv" in result["next_command"]
    cli(*shlex.split(result["next_command"])[1:], "--evaluations=0")


def test_accuracy_is_reported_unasked(task):
    files, labels, _ = task("accuracy")
    Path(files.twin).rename("twin.onnx")
    data = [{**feed, "labels": label} for feed, label in zip(files.feeds, labels, strict=True)]
    result = diagnose(files.model, "twin.onnx", data=data)
    assert (result.objective, result.before.task.name) == ("cosine", "accuracy")
    assert diagnose(files.model, data=data).before.task.samples > 0
    assert diagnose(files.model, "twin.onnx").before.task is None


def test_a_fault_that_only_the_task_shows_is_found(quantized):
    net = small.Builder(0)
    x = net.input("x", [1, 4, 16])
    faint = net.linear(x, 16, 64)
    name, mute = faint.name, np.float32(np.arange(64) == 0)
    loud = net.op("Mul", net.linear(x, 16, 64), 1 - mute)
    files = quantized(net.finish(y=net.op("Add", loud, net.op("Mul", faint, mute / 2))), samples=64)
    files.edit_twin(mutations.rescale, name, 100)
    signs = [oracle.run(files.model, feed)["y"][..., 0] > 0 for feed in files.feeds]
    data = [(feed["x"], sign) for feed, sign in zip(files.feeds, signs, strict=True)]
    assert diagnose(files.model, data=data).findings == ()
    result = diagnose(
        files.model, data=data, objective=lambda y, sign: np.mean((y["y"][..., 0] > 0) == sign)
    )
    assert result.findings[0].by_task
    assert name in result.findings[0].tensors
    assert result.after.task.drop < 5 < result.before.task.drop


def test_a_model_that_loses_the_task_is_not_healthy(quantized):
    files = quantized(small.transformer(), samples=16)
    data = [(feed["x"], oracle.run(files.model, feed)["y"]) for feed in files.feeds]

    def exact(outputs, label):
        return np.allclose(outputs["y"], label, atol=1e-4)

    assert recalibrate(files.model, data=data, evaluations=0).healthy
    result = recalibrate(files.model, data=data, objective=exact, evaluations=0)
    assert result.shortfalls == ("100.0 points of exact lost",)


def test_a_function_with_weights_and_a_direction(task, cli):
    files, labels, _ = task("accuracy")
    Path("m.py").write_text(
        "def miss(outputs, label):\n"
        "    print('noise')\n"
        "    return outputs['logits'].argmax() != label, label\n"
        "miss.lower_is_better = True\n"
    )
    wrong = outputs(files.twin, files.feeds).argmax(-1) != labels
    Path("qbisect.toml").write_text('objective = "m.py:miss"\nlabels = "labels.tsv"')
    shown = cli("gate", files.model, code=1).out
    assert f"miss is {100 * np.average(wrong, weights=labels):.1f}" in shown
    assert "noise" not in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "acuracy"}, "Did you mean accuracy"),
        ({"objective": "accuracy"}, "needs labels"),
        ({"objective": "wer", "labels": "labels.tsv"}, "--vocabulary"),
        ({"objective": "accuracy", "labels": "words.csv"}, "'w.' is not a class"),
        ({"objective": "map", "labels": "numbers.csv"}, "not one of the 5 classes"),
        ({"objective": "eer", "labels": "words.csv"}, "EER is not defined"),
        ({"objective": "none.py:f"}, "no file none.py"),
        ({"objective": lambda *_: None}, "returned None"),
        ({"objective": lambda *_: np.nan}, "finite score"),
    ],
)
@pytest.mark.parametrize("command", [gate, diagnose, recalibrate])
def test_bad_input_is_refused(command, options, message, task):
    files, *_ = task("accuracy", samples=8)
    Path("words.csv").write_text("\n".join(f"w{n}" for n in range(8)))
    Path("numbers.csv").write_text("5\n" * 8)
    with pytest.raises(InputError, match=message):
        command(files.model, **options)
    assert not Path("model.recal.onnx").exists()
