"""Every card, on small files in the formats in which its benchmark is published."""

import bz2
import pickle
import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data, read_collection
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings.files import read_shipped, shipped

LABELS = np.arange(20) % 10


def digits(side, salt=0):
    """The pixel at row 0, column 1 spells the label, so a transposed image is noticed."""
    images = np.zeros((20, side, side, 3), np.uint8)
    images[:, 0, 1], images[:, -1, -1] = 20 * (1 + LABELS[:, None]), (np.arange(20) + salt)[:, None]
    return images


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, "PNG")


@pytest.fixture(autouse=True)
def _data_here(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_DATA", str(tmp_path))


def mnist():
    Path("MNIST/MNIST/raw").mkdir(parents=True)
    for salt, part in enumerate(["train", "t10k"]):
        raw = struct.pack(">4I", 2051, 20, 28, 28) + digits(28, 50 * salt)[..., 0].tobytes()
        Path(f"MNIST/MNIST/raw/{part}-images-idx3-ubyte").write_bytes(raw)
        raw = struct.pack(">2I", 2049, 20) + LABELS.astype(np.uint8).tobytes()
        Path(f"MNIST/MNIST/raw/{part}-labels-idx1-ubyte").write_bytes(raw)


def svhn(prefix=""):
    for salt, part in enumerate(["train", "test"]):
        content = {
            "X": digits(32, 50 * salt).transpose(1, 2, 3, 0),
            "y": (LABELS[:, None] - 1) % 10 + 1,
        }
        savemat(f"{prefix}{part}_32x32.mat", content)


def usps_libsvm():
    rows = [
        f"{label + 1} "
        + " ".join(f"{i + 1}:{v / 127.5 - 1:.6f}" for i, v in enumerate(image.ravel()))
        for image, label in zip(digits(16)[..., 0], LABELS, strict=True)
    ]
    for name in ("usps.bz2", "usps.t.bz2"):
        Path(name).write_bytes(bz2.compress("\n".join(rows).encode()))


def usps_hdf5():
    with h5py.File("usps.h5", "w") as file:
        for part in ("train", "test"):
            file[f"{part}/data"] = digits(16)[..., 0].reshape(20, -1) / 255
            file[f"{part}/target"] = LABELS


def mnist_m():
    for part in ("train", "test"):
        for index, image in enumerate(digits(32)):
            save(f"mnist_m/mnist_m_{part}/{index:08}.png", image)
        lines = [f"{index:08}.png {label}\r\n" for index, label in enumerate(LABELS)]
        Path(f"mnist_m/mnist_m_{part}_labels.txt").write_text("".join(lines))


def digit_five():
    Path("Digit-Five").mkdir()
    one_hot, grey = (
        dict.fromkeys(["label_train", "label_test"], np.eye(10)[LABELS]),
        digits(32)[..., 0],
    )
    savemat("Digit-Five/mnist_data.mat", {"train_32": grey, "test_32": grey} | one_hot)
    savemat("Digit-Five/mnistm_with_label.mat", {"train": digits(28), "test": digits(28)} | one_hot)
    svhn("Digit-Five/svhn_")
    syn = {"data": digits(32), "label": LABELS[:, None]}
    savemat(
        "Digit-Five/syn_number.mat",
        {f"{p}_{k}": v for p in ("train", "test") for k, v in syn.items()},
    )
    cells = np.empty((2, 2), object)
    for row in cells:
        row[0], row[1] = digits(28)[:, None, ..., 0] / 255, LABELS[:, None]
    savemat("Digit-Five/usps_28x28.mat", {"dataset": cells})


def as_files(pattern):
    for part in ("train", "test"):
        for index, (image, label) in enumerate(zip(digits(32), LABELS, strict=True)):
            save(pattern.format(part=part, index=index, label=label), image)


@pytest.mark.parametrize(
    ("write", "domains"),
    [
        (mnist, "mnist"),
        (svhn, "svhn"),
        (lambda: svhn("synth_"), "syn"),
        (usps_libsvm, "usps"),
        (usps_hdf5, "usps"),
        (mnist_m, "mnist-m"),
        (digit_five, "mnist,mnist-m,svhn,syn,usps"),
        (lambda: as_files("digit5/mnist_m/{part}_images/{index}_{label}.jpg"), "mnist-m"),
        (lambda: as_files("digits_dg/MNISTM/{part}/{label}/{index}.png"), "mnist-m"),
    ],
)
def test_digit_formats(write, domains):
    write()
    found = read_collection(resolve({"data": "digits", "domains": domains})).by_domain()
    assert list(found) == domains.split(",")
    for records in found.values():
        assert sorted(record.part for record in records) == ["test"] * 20 + ["train"] * 20
        for record in records:
            assert (
                Reader().open(record.image).getpixel((1, 0)) == (20 * (1 + int(record.label)),) * 3
            )


def test_digits_takes_the_domains_at_hand_and_keeps_their_official_tests_apart():
    mnist(), svhn()
    data = open_data(resolve({"data": "digits", "target": "SVHN"}))
    assert (data.sources, data.targets) == (["mnist"], ["svhn"])
    source, target = (data.load(site, Preprocessing(8)) for site in ("mnist", "svhn"))
    assert [len(split) for split in (*source.splits.values(), *target.splits.values())] == [
        16,
        4,
        20,
    ]
    assert source.warnings[0].startswith("MNIST-M, SYN, USPS are not in")
    with pytest.raises(InputError, match=r"SYN is not in.*yaroslav"):
        open_data(resolve({"data": "digits", "target": "syn"}))


def test_digits_by_the_papers_protocol():
    digit_five()
    sources = open_data(resolve({"data": "digits", "target": "mnist", "preset": "paper"})).sources
    assert [site.partition("/")[0] for site in sources] == [
        *["mnist-m", "mnist-m", "svhn", "svhn", "syn", "syn"],
        *["usps"] * 4,
    ]


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def cifar(classes, binary=False):
    folder = {10: "cifar-10-batches-bin" if binary else "cifar-10-batches-py"}.get(classes)
    folder = Path(folder or ("cifar-100-binary" if binary else "cifar-100-python"))
    folder.mkdir()
    names = (
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
        if classes == 10
        else ["train", "test"]
    )
    for salt, name in enumerate(names):
        rows = digits(32, 20 * salt).transpose(0, 3, 1, 2).reshape(20, -1)
        if binary:
            labels = np.c_[19 - LABELS, LABELS][:, classes == 10 :].astype(np.uint8)
            (folder / f"{name}.bin").write_bytes(np.c_[labels, rows].tobytes())
        else:
            key = b"labels" if classes == 10 else b"fine_labels"
            batch = {
                b"trap": Trap(),
                key: LABELS.tolist(),
                b"coarse_labels": [3] * 20,
                b"data": rows,
            }
            (folder / name).write_bytes(pickle.dumps(batch, protocol=2 + salt % 4))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("classes", "fourth"), [(10, "cat"), (100, "bear")])
def test_cifar_is_read_without_unpickling(classes, fourth, binary):
    cifar(classes, binary)
    records = read_collection(resolve({"data": f"cifar{classes}"})).records
    assert len(records) == (120 if classes == 10 else 40)
    assert {one.label for one in records if one.image[0, 1, 2] == 80} == {fourth}
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(("severity", "marks"), [(5, {104}), (2, {101}), (0, set(range(100, 105)))])
def test_cifar_c_tests_each_corruption_at_the_severity_asked_for(severity, marks):
    cifar(10)
    Path("CIFAR-10-C").mkdir()
    np.save("CIFAR-10-C/labels.npy", np.tile(LABELS, 5))
    images = np.tile(digits(32), (5, 1, 1, 1))
    images[:, 5, 5] = np.repeat(range(100, 105), 20)[:, None]
    for name in read_shipped("card", "cifar10-c")["sets"][1]["layouts"][0]["files"]:
        np.save(f"CIFAR-10-C/{name}.npy", images)
    data = open_data(resolve({"data": "cifar10-c", "severity": severity}))
    assert (len(data.sources), len(data.targets), "test" in data.targets) == (10, 20, True)
    fog = data.load("fog", Preprocessing(32)).splits["fog"]
    assert set(fog.inputs(slice(None))[:, 0, 5, 5]) == marks
    assert np.array_equal(fog.inputs(slice(None))[:, 0, 0, 1], 20 * (1 + fog.labels))


@pytest.mark.parametrize(
    ("card", "pattern", "sizes"),
    [
        ("pacs", "kfold/{domain}/{label}", [16, 4, 20]),
        ("pacs", "pacs/images/{domain}/{label}", [16, 4, 20]),
        ("office-31", "office31/{domain}/images/{label}", [16, 4, 20]),
        ("office-home", "OfficeHomeDataset_10072016/{domain}/{label}", [12, 4, 20, 4]),
        ("modern-office-31", "Modern-Office-31/{domain}/{label}", [14, 2, 20, 4]),
    ],
)
def test_folder_benchmarks(card, pattern, sizes):
    for salt, domain in enumerate(["Art", "Real World"]):
        for index, image in enumerate(digits(8, 50 * salt)):
            save(pattern.format(domain=domain, label=index % 2) + f"/{index}.png", image)
    data = open_data(resolve({"data": card, "target": "real_world"}))
    loaded = [data.load(site, Preprocessing(8)) for site in data.sources + data.targets]
    assert [len(split) for site in loaded for split in site.splits.values()] == sizes


@pytest.mark.parametrize("card", sorted(set(shipped("card")) - {"colored-digits"}))
def test_offline_a_card_says_what_to_put_where(card, tmp_path):
    with pytest.raises(InputError, match=f"is not in {tmp_path}.* Put .* there"):
        open_data(resolve({"data": card}))


def test_a_folder_with_a_cards_name_is_used_unless_the_benchmark_is_here(
    domains, monkeypatch, caplog
):
    monkeypatch.setenv("FEDCAUSAL_DATA", str(Path("elsewhere").absolute()))
    shutil.copytree(domains, "pacs")
    assert list(fedcausal_app.inspect("pacs")["domains"]) == ["blue", "grey", "yellow"]
    assert "as your own data" in caplog.text
    shutil.copytree(domains, "elsewhere/PACS", ignore=shutil.ignore_patterns("blue"))
    assert list(fedcausal_app.inspect("pacs")["domains"]) == ["grey", "yellow"]
    assert "For that, write ./pacs" in caplog.text


@pytest.mark.parametrize(
    ("card", "names"), [("cifar10", ["airplane", "truck"]), ("cifar100", ["apple", "bottle"])]
)
def test_dassls_numbered_folders_get_their_class_names(domains, monkeypatch, card, names):
    monkeypatch.setenv("FEDCAUSAL_DATA", str(Path.cwd() / "data"))
    for part, domain in (("train", "grey"), ("test", "blue")):
        for number, source in (("000", "one"), ("009", "two")):
            shutil.copytree(domains / domain / source, Path("data", card, part, number))
    assert fedcausal_app.inspect(card)["classes"] == names
