"""A technique changes a module's class, which keeps its weights, names and hooks as they are."""

from typing import TypeVar, cast

from torch import nn

Subclass = TypeVar("Subclass", bound=nn.Module)


def change_class(module: nn.Module, subclass: type[Subclass]) -> Subclass:
    """Make the module an instance of a subclass of its own class, and return it.

    Never set `forward` on a module inside a layer instead. torch.compile tells such modules apart
    by identity, so it would compile every layer anew, and it gives up at the ninth.
    """
    assert issubclass(subclass, type(module)), f"{subclass} would undo {type(module)}"
    module.__class__ = subclass
    return cast(Subclass, module)
