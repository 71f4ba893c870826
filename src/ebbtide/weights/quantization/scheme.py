"""What a checkpoint's quantization config comes to: a scheme for each module that has one."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ebbtide.types.quantized import GroupFormat, NamedScheme, ScaledFormat, TensorSource
from ebbtide.weights.quantization.stored_module import StoredModule


class Scheme(NamedScheme, Protocol):
    """One way of storing a matrix. Equal ones are one, so each is a frozen dataclass."""

    def group_format(self, width: int) -> GroupFormat | None:
        """As far as the config tells. None if the kernels cannot take the codes as they are."""

    def scaled_format(self, width: int) -> ScaledFormat | None:
        """As far as the config tells. None if its matrices are no `ScaledSource`s."""

    def take(self, module: StoredModule) -> TensorSource:
        """Checks the types and the shapes of the module's tensors."""


@dataclass(frozen=True)
class QuantizationConfig:
    method: str  # as the setting `quantization` has it
    rules: Sequence[tuple[Container[str], Scheme | None]]  # the first that lists a module decides

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.rules if scheme is not None))

    def scheme_of(self, module: str) -> Scheme | None:
        return next((scheme for listed, scheme in self.rules if module in listed), None)
