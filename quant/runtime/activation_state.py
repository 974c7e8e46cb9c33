"""A model's input quantizers as named tensors, and back."""

from collections.abc import Callable, Iterator

from torch import Tensor

from .quantization import Quantization


def activation_tensors(quantization: Quantization) -> Iterator[tuple[str, Tensor]]:
    for quantizer, tap in quantization.stored_activations().items():
        yield f"{tap.name}:activation:scale", quantizer.scale.detach()
        yield f"{tap.name}:activation:zero", quantizer.zero
        if quantizer.balance is not None:
            yield f"{tap.name}:activation:balance", quantizer.balance


def restore_activations(quantization: Quantization, take: Callable[[str, Tensor], Tensor]) -> None:
    """`take(name, like)` gives the stored tensor of that name, in the shape and on the device of another."""
    for quantizer, tap in quantization.stored_activations().items():
        quantizer.set_scale(take(f"{tap.name}:activation:scale", quantizer.base))
        quantizer.zero = take(f"{tap.name}:activation:zero", quantizer.zero)
        if quantizer.balance is not None:
            quantizer.balance = take(f"{tap.name}:activation:balance", quantizer.balance)
