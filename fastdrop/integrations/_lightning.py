"""Hooks for `lightning` and `pytorch_lightning`, two copies of one library that each want their own Callback class."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastdrop.conversion import revert
from fastdrop.integrations._adopting import adopt


def _copy(value: Any, kinds: tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """A deep copy with change(x) for each x of these kinds. deepcopy would refuse activations that pickle takes."""
    changed: dict[int, tuple[Any, Any]] = {}  # by id. The original is held, so that its id stays its own

    class Writer(pickle.Pickler):
        def persistent_id(self, found: Any) -> int | None:
            if isinstance(found, kinds) and id(found) not in changed:
                changed[id(found)] = found, change(found)
            return id(found) if id(found) in changed else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return changed[key][1]

    Writer(file := io.BytesIO()).dump(value)
    return Reader(io.BytesIO(file.getvalue())).load()


def _as_stock(value: nn.Module | Tensor) -> nn.Module | Tensor:
    """The copy shares the module's tensors, so it costs no memory and the file holds them once."""
    return value if isinstance(value, Tensor) else revert(_copy(value, (Tensor,), _as_stock))


class Hooks:
    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        # After configure_model and the strategy's wrappers, and before the sanity check compiles anything.
        adopt(pl_module, trainer.is_global_zero)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """`save_hyperparameters` pickles modules too. Converted, they would need fastdrop to load."""
        arguments = checkpoint.get(pl_module.CHECKPOINT_HYPER_PARAMS_KEY)
        if type(arguments) is dict:  # the checkpoint's own, and not an OmegaConf
            arguments |= _copy(arguments, (nn.Module, Tensor), _as_stock)
