"""Quantize a model with one peer. Needs NNCF and onnxsim, in an environment of their own."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("NNCF_CI", "1")

from benchmarks.scoring import cosine, load_feeds, outputs  # isort: skip

import numpy as np
import onnx

from fixtures.peer import quantize_with_ort


def ort(model, output, feeds, _):
    quantize_with_ort(model, output, feeds)


def ort_layers(model, output, feeds, _):
    layers = ["MatMul", "Gemm", "Conv"]
    quantize_with_ort(model, output, feeds, per_channel=True, op_types_to_quantize=layers)


def nncf_options(feeds, args):
    import nncf

    return {
        "model_type": None if args.cnn else nncf.ModelType.TRANSFORMER,
        "subset_size": len(feeds),
    }


def nncf_plain(model, output, feeds, args):
    import nncf

    twin = nncf.quantize(onnx.load(model), nncf.Dataset(feeds), **nncf_options(feeds, args))
    onnx.save(twin, output)


def nncf_search(model, output, feeds, args):
    import nncf
    import onnxruntime

    expected = outputs(model, feeds)

    def validate(twin, places):
        session = onnxruntime.InferenceSession(twin.SerializeToString())
        each = [cosine([expected[i]], session.run(None, feeds[i])[:1]) for i in places]
        return float(np.mean(each)), each

    places = nncf.Dataset(range(len(feeds)), lambda place: feeds[place])
    twin = nncf.quantize_with_accuracy_control(
        onnx.load(model), places, places, validate, max_drop=args.error, **nncf_options(feeds, args)
    )
    onnx.save(twin, output)


def onnxsim_plain(model, output, feeds, _):
    import onnxsim

    smoothed = onnxsim.apply_smoothquant(onnx.load(model), feeds)
    onnx.save(onnxsim.quantize_static(smoothed, feeds, method="mse"), output)


def onnxsim_search(model, output, feeds, args):
    import onnxsim

    decibels = -10 * np.log10(2 * args.error)
    found = onnxsim.search_activation_precision_for_budget(onnx.load(model), feeds, budget=decibels)
    onnx.save(found.model, output)


PEERS = {
    "ort": ort,
    "ort-layers": ort_layers,
    "nncf": nncf_plain,
    "onnxsim": onnxsim_plain,
    "nncf-search": nncf_search,
    "onnxsim-search": onnxsim_search,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model", type=Path)
    parser.add_argument("samples", type=Path, help="a folder of .npz files")
    parser.add_argument("output", type=Path)
    parser.add_argument("--cnn", action="store_true")
    parser.add_argument("--error", type=float, default=0.003, help="a search's 1 - cosine")
    args = parser.parse_args()
    PEERS[args.peer](args.model, args.output, load_feeds(sorted(args.samples.iterdir())), args)


if __name__ == "__main__":
    main()
