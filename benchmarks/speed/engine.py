"""The floor of `build`: bare TensorRT-RTX parses a model, builds it and saves the engine."""

import sys
from pathlib import Path

import numpy as np
import tensorrt_rtx as trt


def main(model, samples):
    feed, log = np.load(min(Path(samples).iterdir())), trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, log), builder.create_builder_config()
    if not parser.parse_from_file(model):
        sys.exit(f"{model} does not parse")
    inputs = map(network.get_input, range(network.num_inputs))
    if dynamic := [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]:
        profile = builder.create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, *[feed[name].shape] * 3)
        config.add_optimization_profile(profile)
    Path("bare.engine").write_bytes(builder.build_serialized_network(network, config))


if __name__ == "__main__":
    main(*sys.argv[1:])
