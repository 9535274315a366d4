import re
import subprocess
import sys

from support import ROOT


def test_make_gpu_writes_its_table_without_a_network():
    command = ["make", "--silent", "gpu", f"PYTHON={sys.executable}", "GPU=--rehearse"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = (
        r"Tests \| 1 (skipped|passed).* matrix rate \| \d+%.* peft \| [\d.]+ .* epoch \| \d+ times"
    )
    assert re.search(rows, done.stdout, re.DOTALL)
