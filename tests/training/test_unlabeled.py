"""Windows without a label that are kept: their target, the model's classes, and the state."""

import numpy as np
import pytest
import torch

import shardwin as sw

LABELS = np.repeat([0, 0, 0, np.nan, 1], 20)


def dataset(window, **options):
    return sw.WindowDataset(sw.from_arrays(np.zeros((100, 1), "f4"), LABELS), window, 128, **options)


@pytest.mark.parametrize("at", ["last", "max", "majority"])
def test_a_window_without_any_label_has_the_target_that_losses_ignore(at):
    ((_, y),) = dataset(sw.Window(10, stride=10, target=sw.Label(at, missing="keep")), shuffle=False)
    assert y.tolist() == [0] * 6 + [-100] * 2 + [1] * 2


def test_the_model_has_no_logit_for_them():
    data = dataset(sw.Window(1, target=sw.Label(missing="keep")), balance="equal")
    torch.testing.assert_close(data.correct_logits(torch.zeros(2)), torch.tensor([3.0, 1.0]).log())
    torch.testing.assert_close(data.correct_logits(torch.zeros(1)), -torch.tensor([3.0]).log())


@pytest.mark.parametrize(
    ("window", "named"),
    [(sw.Window(1, cover=True), "cover"), (sw.Window(1, target=sw.Label(missing="keep")), "missing")],
)
def test_a_state_names_cover_and_missing_only_where_they_are_used(window, named):
    state = dataset(sw.Window(1)).state_dict()
    assert named not in str(state)
    with pytest.raises(sw.ShardwinError, match=named):
        dataset(window).load_state_dict(state)
