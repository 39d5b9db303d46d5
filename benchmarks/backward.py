"""The two gradients of single layers, beside PyTorch in its better layout. Weights are packed in each call.

python -m benchmarks.backward --threads 1
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import cpudispatch as cd
from cpudispatch.dispatch.workload import Workload

# The side of the image, inputs, outputs, kernel and stride, in ResNet-18 and MobileNetV2.
LAYERS = {
    "3x3": [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (14, 256, 256, 3, 1), (7, 512, 512, 3, 1)],
    "depthwise": [(112, 32, 32, 3, 1), (56, 144, 144, 3, 1), (56, 144, 144, 3, 2), (14, 384, 384, 3, 1)],
    "1x1": [(56, 24, 144, 1, 1), (14, 384, 64, 1, 1), (7, 320, 1280, 1, 1)],
    "strided": [(224, 3, 64, 7, 2), (56, 64, 128, 3, 2), (14, 256, 512, 3, 2)],
}


def best_seconds(run: Callable[[], Any], calls: int) -> float:
    time.sleep(0.05)  # the other library's workers stop spinning
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def ratio(node: Any, calls: int) -> float:
    """PyTorch's time over ours, after a check that the two agree."""
    layer, impl, workload = node.forward, cd.select_impl(node), Workload(node)
    zeros = {"x": np.zeros(node.input_shape, "float32"), "weights": np.zeros(node.weight_shape, "float32")}
    x, w, dy = (torch.from_numpy((zeros | workload.operands)[name]) for name in ("x", "weights", "dy"))
    padding, wanted = [before for before, _ in layer.padding], [node.has_weights, not node.has_weights, False]
    geometry = (None, layer.stride, padding, layer.dilation, False, [0, 0], layer.groups, wanted)
    theirs = []
    for layout in (torch.contiguous_format, torch.channels_last):
        tensors = [dy.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2), w]
        tensors = [each.contiguous(memory_format=layout) for each in tensors]
        theirs.append(partial(torch.ops.aten.convolution_backward, *tensors, *geometry))
    dx, dw, _ = theirs[1]()
    workload.expect((dx.permute(0, 2, 3, 1) if node.has_weights else dw).contiguous().numpy())
    if fault := workload.fault(runner := workload.prepare(impl)):
        raise SystemExit(f"{node.label}: {fault}")
    ours = best_seconds(partial(workload.time, runner, cold=False), calls)
    found = min(best_seconds(run, calls) for run in theirs) / ours
    print(f"{node.label:70} {impl.name:20} {1e3 * ours:7.2f} ms {found:5.2f}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(LAYERS))
    for name, default in (("threads", 1), ("batch", 16), ("calls", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    cd.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    for suite in options.suites:
        layers = []
        for side, inputs, outputs, taps, stride in LAYERS[suite]:
            groups = inputs if suite == "depthwise" else 1
            shapes = (options.batch, side, side, inputs), (outputs, inputs // groups, taps, taps)
            layers.append(
                cd.ConvNode(*shapes, stride, taps // 2, 1, groups, channels_last=True, constant_weights=False)
            )
        for kind in (cd.ConvBackwardDataNode, cd.ConvBackwardWeightsNode):
            mean = statistics.geometric_mean([ratio(kind(layer), options.calls) for layer in layers])
            print(f"{suite}, {kind.log_propagation}: {mean:.2f} times as fast as PyTorch\n")


if __name__ == "__main__":
    main()
