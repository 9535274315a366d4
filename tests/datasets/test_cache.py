"""The caches: what they may remember, how they are trimmed, and that they work read-only."""

import errno
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import BIN, call_main

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.cache import images
from fedcausal_app.datasets.cache.images import decode_all
from fedcausal_app.datasets.images.reader import Reader

FILE, SIZE = Path("a.png"), Preprocessing(2)


def paint(level):
    Image.new("RGB", (2, 2), (level,) * 3).save(FILE)


@pytest.mark.parametrize("mishap", ["away", "overwritten", "unreadable"])
def test_a_moments_mishap_is_not_remembered(cold_cache, monkeypatch, mishap):
    def failing(path):
        raise OSError(errno.EIO, "Input/output error")

    def disturbed(*arguments):  # after the files were hashed, before they are decoded
        with monkeypatch.context() as patch:
            if mishap == "unreadable":
                patch.setattr(Path, "read_bytes", failing)
            FILE.unlink() if mishap == "away" else paint(200)
            return build(*arguments)

    paint(10)
    build = images._build
    with monkeypatch.context() as patch:
        patch.setattr(images, "_build", disturbed)
        first = decode_all([FILE], SIZE, "", Reader())
    assert first.unreadable or (first.store == 200).all()
    paint(10)
    again = decode_all([FILE], SIZE, "", Reader())
    assert (again.unreadable, np.unique(again.store).tolist()) == ({}, [10])


def test_a_lack_of_memory_is_not_blamed_on_the_file(cold_cache, monkeypatch):
    def failing(image):
        raise MemoryError

    paint(10)
    with monkeypatch.context() as patch:
        patch.setattr("fedcausal_app.datasets.images.formats.to_srgb", failing)
        with pytest.raises(MemoryError):
            decode_all([FILE], SIZE, "", Reader())
    assert decode_all([FILE], SIZE, "", Reader()).unreadable == {}


def test_a_complete_cache_is_usable_read_only(on_clip, clip, domains, cold_cache):
    expected = on_clip(rounds=0).result["final_weights_sha256"]
    subprocess.run(["chmod", "-R", "a-w", cold_cache], check=True)
    # Root writes anywhere, unless it gives up that right.
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    assert subprocess.run([*as_user, "touch", cold_cache / "x"], capture_output=True).returncode
    flags = f"--data {domains} --target blue --rounds 0 --engine inline --out run"
    flags += " --set profile=cpu --set report=false"
    command = [*as_user, BIN / "fedcausal", "run", *flags.split()]
    done = subprocess.run(
        [*command, "--backbone", f"open_clip:local-dir:{clip}"], capture_output=True, text=True
    )
    subprocess.run(["chmod", "-R", "u+w", cold_cache], check=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("run/result.json").read_text())["final_weights_sha256"] == expected


def test_trimming_removes_what_was_used_longest_ago_and_nothing_of_the_users(
    on_clip, domains, cold_cache, capsys, monkeypatch
):
    def sizes(*flags):
        return json.loads(call_main(capsys, monkeypatch, "cache", "--json", *flags)[1])["bytes"]

    expected = on_clip(rounds=0).result["final_weights_sha256"]
    needed = sizes()
    other = Path(shutil.copytree(domains, "other"))
    Image.new("RGB", (9, 9), "red").save(other / "grey/one/00.png")
    on_clip(rounds=0, data=other)
    own = [cold_cache / "sites/run/a/round-000001.safetensors", cold_cache / "images/mine.txt"]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for path in cold_cache.rglob("*"):
        os.utime(path, (0, time.time() - 10 * 86_400))
    on_clip(rounds=0)  # uses the first run's entries again
    assert sizes()["images"] > needed["images"]
    trimmed = sizes("--older-than", 5)
    assert (trimmed["images"], trimmed["features"]) == (needed["images"], needed["features"])
    assert 0 < sum(sizes("--trim", "100kB").values()) <= 100_000

    status, output, _ = call_main(capsys, monkeypatch, "cache", "--trim", 0)
    assert (status, "never trimmed" in output) == (0, True)
    assert {kind for kind, size in sizes().items() if size} == {"sites", "seen"}
    assert [path.read_text() for path in own] == ["mine"] * 2
    assert on_clip(rounds=0).result["final_weights_sha256"] == expected
    assert call_main(capsys, monkeypatch, "cache", "--trim", "much")[0] == 2
