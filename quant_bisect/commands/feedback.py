"""Complete the samples of a stateful model, by running the float model through them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from quant_bisect.commands.setup import Setup
from quant_bisect.data import Feed
from quant_bisect.data.sources import Samples
from quant_bisect.data.state import Feedback
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.segments import cut
from quant_bisect.runtime.chain import Chain


def with_state(samples: Samples, feedback: Feedback, model: Path, setup: Setup) -> Samples:
    """If the model is itself quantized, it runs with its activation quantizers off."""

    def feeds() -> Iterator[Feed]:
        graph, names = read(model), list(dict.fromkeys(feedback.outputs.values()))
        recipe = UNCHANGED.switching_off(graph.activations)
        with replace(setup, jobs=1, scheduler=None).runtime() as runtime:
            chain = Chain.of(runtime, graph, cut(graph, names[:1], [names]), recipe, literal=True)
            yield from feedback.steps(samples, chain.run)

    return replace(samples, feeds=feeds()) if feedback.outputs else samples
