"""What an earlier release stored still opens, and a program written against it still runs.

Each `format-N/` is a tiny run that a release of that format wrote, with some of its predictions.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import rounds_of, weights_of

import fedcausal_app

HERE = Path(__file__).parent
FORMATS = sorted(HERE.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request):
    return Path(shutil.copytree(request.param, "stored"))


def test_its_model_predicts_as_it_did(stored):
    expected = json.loads((stored / "predictions.json").read_text())
    predictions = fedcausal_app.load(stored).predict(np.array(expected["images"], np.uint8))
    assert [one.label for one in predictions] == expected["labels"]
    assert [one.confidence for one in predictions] == pytest.approx(
        expected["confidences"], abs=1e-5
    )


def test_it_resumes_repeats_and_gets_a_report(stored):
    assert fedcausal_app.write_report(stored).exists()
    before = rounds_of(stored)
    extended = fedcausal_app.resume(stored, rounds=3, report=False, progress=False)
    assert rounds_of(stored)[:2] == before
    again = fedcausal_app.run(config=stored / "config.yaml", progress=False)
    assert extended.result["validation"] == pytest.approx(again.result["validation"], abs=0.01)
    for name, array in weights_of(again).items():  # another CPU rounds in another way
        np.testing.assert_allclose(weights_of(extended)[name], array, atol=1e-4)


def test_a_program_that_uses_the_public_names_runs(domains):
    done = subprocess.run(
        [sys.executable, HERE / "program.py", domains], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
