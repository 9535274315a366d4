import os

import pytest

from fedcausal_app import InputError
from fedcausal_app.experiment.orders import TrainOrder, read_order, write_order


def test_an_order_keeps_a_path_that_is_not_utf8():
    order = TrainOrder({"data": os.fsdecode(b"/data/caf\xe9"), "target": ["a"]}, resume=True)
    assert read_order(write_order(order).encode().decode()) == order


def test_an_order_of_another_release_is_refused():
    with pytest.raises(InputError, match="same release"):
        read_order('{"settings": {"method": "fedavg"}, "resume": false}')
