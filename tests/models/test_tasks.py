import numpy as np
import pytest
import torch

from fedcausal_app.datasets.types import Split
from fedcausal_app.tasks import SingleLabel


def test_a_single_label_tasks_parts_agree():
    task, labels = SingleLabel(), torch.tensor([0, 2, 1, 1])
    logits = torch.tensor([[3.0, 0, 1], [0, 1, 2], [5, 4, 0], [0, 9, 0]])
    logs, targets = task.log_probabilities(logits), task.targets(labels, 3)
    torch.testing.assert_close(task.probabilities(logits), logs.exp())
    for smoothing in (0, 0.3):
        expected = -(targets.lerp(torch.tensor(1 / 3), smoothing) * logs).sum(dim=1).mean()
        torch.testing.assert_close(task.loss(logits, labels, smoothing), expected)
    assert task.decide(logs).tolist() == [0, 2, 0, 1]
    scores = task.test_scores(
        logs.numpy(), Split(logs.numpy(), np.arange(4), labels.numpy()), "abc", 1
    )
    assert scores["accuracy"] == 0.75
    assert scores["loss"] == pytest.approx(task.loss(logits, labels).item())
