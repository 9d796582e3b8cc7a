"""Measures the ranges with which `stages/ocr/networks.py` rounds activations to int8."""

import json

import cv2
import numpy as np

from benchmarks.common import data_folder
from stages.ocr import detection, networks, recognition
from stages.ocr.networks import ops, ov

PAGES = ("funsd/training_data/images/*", "scans/train/*/*")
EVERY = 16
# A few outliers are clipped, in return for finer steps for the rest.
PERCENTILES = (0.001, 99.999)


class Observer:
    """Stands in for a `Network`, and keeps the extremes of each quantisable layer's input."""

    def __init__(self, graph):
        self.name, layers = graph.friendly_name, networks.quantisable(graph)
        self.seen = {layer.friendly_name: [] for layer in layers}
        results = [*graph.get_results(), *(ops.result(layer.input_value(0)) for layer in layers)]
        self.run = ov.Core().compile_model(
            ov.Model(results, graph.get_parameters()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )

    def __call__(self, images):
        result, *inputs = self.run([images[:, None]]).to_tuple()
        for extremes, values in zip(self.seen.values(), inputs, strict=True):
            extremes.append(np.percentile(values.ravel()[:: 1 + values.size // 10**6], PERCENTILES))
        return result

    def ranges(self):
        return {
            name: [round(float(bound), 3) for bound in np.mean(extremes, axis=0)]
            for name, extremes in self.seen.items()
        }


def main():
    graph, alphabet = networks.recogniser()
    finding, reading = Observer(networks.detector()), Observer(graph)
    recogniser = recognition.Recogniser(reading, alphabet)
    for path in sorted(path for pattern in PAGES for path in data_folder().glob(pattern))[::EVERY]:
        grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        recogniser.read(grey, detection.find_lines(finding, grey, grey.size)[::6])
    ranges = {observer.name: observer.ranges() for observer in (finding, reading)}
    networks.RANGES.write_text(json.dumps(ranges).replace("], ", "],\n ") + "\n")


if __name__ == "__main__":
    main()
