"""Tests that one training process accepts a machine with several GPUs."""

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tests.support.models import save_tiny_model
from trainers.core.trl_internals import PrefixSharingGRPOTrainer, PrefixSharingSFTTrainer


@pytest.mark.parametrize(
    ("stock_class", "trainer_class", "config_class", "options"),
    [
        (SFTTrainer, PrefixSharingSFTTrainer, SFTConfig, {}),
        (GRPOTrainer, PrefixSharingGRPOTrainer, GRPOConfig, {"reward_funcs": len}),
    ],
)
def test_trainer_uses_one_of_several_gpus(tmp_path, stock_class, trainer_class, config_class, options):
    model_directory = save_tiny_model(tmp_path)

    def create_trainer(trainer_class):
        config = config_class(str(tmp_path), use_cpu=True, bf16=False, per_device_train_batch_size=8, report_to="none")
        config._n_gpu = 4  # Transformers stores `torch.cuda.device_count()` here, unless a launcher has set a rank.
        dataset = Dataset.from_dict({"prompt": ["a"], "completion": [" b"]})
        return trainer_class(model_directory, args=config, train_dataset=dataset, **options)

    with pytest.raises(ValueError, match=r"nn\.DataParallel"):
        create_trainer(stock_class)
    trainer = create_trainer(trainer_class)
    assert (trainer.args.n_gpu, trainer.args.train_batch_size) == (1, 8)
