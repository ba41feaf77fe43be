"""For Hugging Face's Trainer and its subclasses, such as those of TRL and sentence-transformers."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fastdrop.integrations._adopting import adopt

__all__ = ["FastdropCallback"]


class FastdropCallback(TrainerCallback):
    """Enables fastdrop and converts the model in every rank when training begins. Both outlast the training."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Not on_init_end: `train` itself calls model_init and applies Liger's patches.
        adopt(kwargs["model"], state.is_world_process_zero)
