import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of

from fedcausal_app.common.arrays import sha256, weighted_mean
from fedcausal_app.protocol.packing import pack, unpack
from fedcausal_app.protocol.replies import TrainReply
from fedcausal_app.stored.arrays import read_arrays, write_arrays
from fedcausal_app.stored.files import atomic

dtypes = st.sampled_from(["float32", "float64", "int64"])
shapes = arrays_of.array_shapes(min_dims=0, min_side=0)


@given(st.dictionaries(st.text(max_size=5), arrays_of.arrays(dtypes, shapes), max_size=6))
def test_arrays_travel_unchanged_as_one_array_for_each_dtype(arrays):
    content = pack(TrainReply(losses={"é": 1.5}, weights=arrays))
    assert set(content["arrays"]) == {array.dtype.name for array in arrays.values()}
    received = unpack(TrainReply, content)
    assert (received.losses, sha256(received.weights)) == ({"é": 1.5}, sha256(arrays))


def test_the_mean_is_weighted_and_keeps_dtypes():
    items = [{"w": np.float32([w]), "n": np.array(n)} for w, n in [(1, 10), (5, 11)]]
    mean = weighted_mean(items, [1, 3])
    assert (mean["w"].dtype, mean["w"], mean["n"].dtype, mean["n"]) == ("float32", 4, "int64", 11)


def test_files_keep_transposed_and_scalar_arrays(tmp_path):
    arrays = {"matrix": np.arange(6.0).reshape(2, 3).T, "scalar": np.array(3)}
    write_arrays(tmp_path / "file", arrays)
    assert sha256(read_arrays(tmp_path / "file")) == sha256(arrays)


def test_a_write_that_breaks_leaves_the_old_file(tmp_path):
    def break_halfway():
        with atomic(tmp_path / "file") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        break_halfway()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
