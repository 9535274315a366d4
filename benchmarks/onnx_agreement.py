"""Export a model, and compare onnxruntime with PyTorch on images at their own sizes.

python benchmarks/onnx_agreement.py RUN IMAGE_FOLDER
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import fedcausal_app
from fedcausal_app.datasets.listing.folders import find_images

IMAGES = 200


def main() -> None:
    run, paths = sys.argv[1], list(find_images(Path(sys.argv[2])))
    paths = paths[:: max(len(paths) // IMAGES, 1)][:IMAGES]
    with tempfile.TemporaryDirectory() as scratch:
        session = onnxruntime.InferenceSession(fedcausal_app.export(run, Path(scratch, "m.onnx")))
    gaps = []
    for path, expected in zip(paths, fedcausal_app.load(run, "cpu").stream(paths), strict=True):
        image = np.asarray(Image.open(path).convert("RGB"))
        found = session.run(["probabilities"], {"images": image[None]})[0][0]
        gaps.append(np.abs(found - expected.probabilities).max())
    print(f"{len(gaps)} images: probabilities differ by at most {max(gaps):.1e}")


if __name__ == "__main__":
    main()
