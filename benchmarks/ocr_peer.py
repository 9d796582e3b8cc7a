"""Reads images with a peer on one thread, and prints its words and its processor time as JSON.

It runs in the peer's environment. The first image is read twice, and loading is not timed.
"""

import json
import os
import subprocess
import sys

SWITCHES = (
    "OPENVINO_TELEMETRY_OPTOUT",
    "ORT_DISABLE_TELEMETRY",
    "OMP_THREAD_LIMIT",
    "OMP_NUM_THREADS",
)
TUNED = {
    "Global.use_cls": False,
    "Global.max_side_len": 1024,
    "Det.limit_side_len": 32,
    "Rec.rec_batch_num": 1,
    "Rec.rec_img_shape": [3, 48, 32],
}


def rapidocr(openvino, changes):
    import cv2
    from rapidocr import EngineType, RapidOCR

    cv2.setNumThreads(1)
    runtime = EngineType.OPENVINO if openvino else EngineType.ONNXRUNTIME
    engine = RapidOCR(
        params={f"{part}.engine_type": runtime for part in ("Det", "Cls", "Rec")}
        | {
            "EngineConfig.openvino.inference_num_threads": 1,
            "EngineConfig.onnxruntime.intra_op_num_threads": 1,
            "Global.log_level": "error",
            "Global.return_word_box": True,
        }
        | changes
    )

    def read(path):
        words = (word for line in engine(path).word_results for word in line if word and word[2])
        for text, _, corners in words:
            across, down = zip(*corners, strict=True)
            yield text, list(map(float, (min(across), min(down), max(across), max(down))))

    return read


def tesseract(path):
    table = subprocess.run(["tesseract", path, "-", "tsv"], capture_output=True, check=True).stdout
    for row in table.decode().splitlines()[1:]:
        *_, x, y, width, height, _, text = row.split("\t")
        if text.strip():
            yield text, [int(x), int(y), int(x) + int(width), int(y) + int(height)]


PEERS = {
    "rapidocr": lambda: rapidocr(False, {}),
    "rapidocr_openvino": lambda: rapidocr(True, {}),
    "rapidocr_tuned": lambda: rapidocr(True, TUNED),
    "tesseract": lambda: tesseract,
}

if __name__ == "__main__":
    os.environ |= dict.fromkeys(SWITCHES, "1")
    name, *paths = sys.argv[1:]
    reader = PEERS[name]()
    list(reader(paths[0]))
    started = sum(os.times()[:4])
    pages = {os.path.basename(path): list(reader(path)) for path in paths}
    print(json.dumps({"seconds": sum(os.times()[:4]) - started, "pages": pages}))
