"""The private parts of a LightningModule that the fused path knows of. A test pins what each of them does."""

from torch import nn

#: What a module's properties read, with the values that they have before it meets a Trainer.
WITHOUT_TRAINER = {"_trainer": None, "_fabric": None}


def is_compiled_whole(module: nn.Module) -> bool:
    """Whether the Trainer was given `torch.compile(module)`, which it takes apart."""
    return bool(getattr(module, "_compiler_ctx", None))
