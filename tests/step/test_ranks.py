import pytest
from torch import nn

import outgrow as og
from tests.ranks import run
from tests.step.test_several import resume, train_a_gan, train_with_muon
from tests.support import zoo
from tests.support.slabs import forget_models
from tests.support.twins import Twins


def _several(options, folder):
    train_with_muon(options | {"max_grad_norm": 0.1})
    train_a_gan(options)
    resume(options, folder)
    forget_models()


@pytest.mark.parametrize(
    "options", [{"zero": 1}, {"zero": 2, "host_cache": 0}, {"zero": 3, "precision": "bf16"}], ids=str
)
def test_several_optimizers(options, tmp_path):
    run(2, _several, options, tmp_path / "saved")


def _unprepared_head():
    twins, head = Twins(zoo.mlp), nn.Linear(16, 16)
    with pytest.raises(og.OutgrowError, match="was not prepared"):
        twins.optimizer.backward(zoo.vector_loss(lambda x: head(twins.model(x)), 0), weight=3)
    forget_models()


def test_a_weight_cannot_reach_a_module_that_the_ranks_do_not_share():
    run(2, _unprepared_head)
