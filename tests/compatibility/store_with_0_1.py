"""Run by release 0.1: it stores runs whose meaning a later release could change by mistake.

python store_with_0_1.py IMAGES HF_CLIP HF_WITH_A_PROCESSOR_THAT_SWAPS_COLOURS ODD_IMAGES
"""

import json
import sys
from pathlib import Path

import fedcausal_app

data, clip, swapping, odd = sys.argv[1:]
COMMON = {"data": data, "target": "blue", "engine": "inline", "profile": "cpu", "local_steps": 2}
COMMON |= {"lr_schedule": "constant", "report": False, "progress": False}
RUNS = {
    "clip without text": {"method": "caufed-clip", "backbone": f"hf:local-dir:{clip}"},
    "clip that trains": {"method": "fedavg", "backbone": f"hf:local-dir:{clip}"},
    "unswapped colours": {"method": "fedcausal", "backbone": f"hf:local-dir:{swapping}"},
    "adapted": {"method": "fedcausal", "backbone": f"hf:local-dir:{clip}", "adapt": True},
    "odd folder": {"method": "fedavg", "backbone": "mlp", "data": odd, "images_per_domain": 30},
    "odd table": {"method": "fedavg", "backbone": "mlp", "data": f"{odd}/metadata.csv"},
}

assert Path(fedcausal_app.__file__).is_relative_to(Path(sys.path[1]))
for name, settings in RUNS.items():
    run = fedcausal_app.run(**COMMON | settings, rounds=1, out=name)
    longer = fedcausal_app.run(**COMMON | settings, rounds=2, out=f"{name}, longer")
    predictions = fedcausal_app.load(run).predict(Path(odd if "odd" in name else data, "blue"))
    found = [one.probabilities.tolist() for one in predictions]
    (run.folder / "predictions.json").write_text(json.dumps(found))
fedcausal_app.compare(**COMMON, methods="fedavg", backbone="mlp", rounds=1, out="comparison")
