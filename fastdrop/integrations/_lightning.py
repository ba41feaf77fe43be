"""Hooks for `lightning` and `pytorch_lightning`, two copies of one library that each want their own Callback class."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from fastdrop.conversion import revert
from fastdrop.integrations._adopting import adopt


def _stock_copy(model: nn.Module) -> nn.Module:
    """It shares the model's tensors, so it costs no memory and the file holds them once."""
    held = [*model.parameters(), *model.buffers(), *(v for module in model.modules() for v in vars(module).values())]
    return revert(deepcopy(model, {id(value): value for value in held if isinstance(value, Tensor)}))


class Hooks:
    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        # After configure_model and the strategy's wrappers, and before the sanity check compiles anything.
        adopt(pl_module, trainer.is_global_zero)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """`save_hyperparameters` pickles a module that is an argument. Converted, it would need fastdrop to load."""
        arguments = checkpoint.get(pl_module.CHECKPOINT_HYPER_PARAMS_KEY)
        if type(arguments) is dict:  # the checkpoint's own, and not an OmegaConf
            arguments |= {name: _stock_copy(value) for name, value in arguments.items() if isinstance(value, nn.Module)}
