"""Gemma's per-layer embeddings: each layer ends with a block that looks at its token again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.layer_inputs import GatedLayerInput, TableRows
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Activation


@dataclass(frozen=True)
class LayerInputs:
    projected: Op  # reads the embeddings, so it must run before a layer adds to them
    finish_layer: Callable[[Tensors, Op, int], Op]  # takes the layer's own tensors and its index


@dataclass(frozen=True)
class LayerInputsSpec:
    width: int  # for one layer
    table: Name
    table_rows: int
    projection: Name  # of the embeddings
    projection_norm: NormSpec
    activation: Activation
    gate: Name  # these three are each layer's own
    output: Name
    output_norm: NormSpec
    image_token: int = 0  # see `TableRows`

    def take(self, tensors: Tensors, embedded: Op, num_layers: int) -> LayerInputs:
        size, whole_width = embedded.width, num_layers * self.width
        projection = tensors.linear([self.projection], [whole_width], size)
        projected = MatMul(embedded, projection, scale=size**-0.5)
        table = tensors.weight(self.table, self.table_rows, whole_width)
        layer_input = partial(
            GatedLayerInput,
            projected=projected,
            looked_up=TableRows(table, self.image_token),
            norm=self.projection_norm.take(tensors, self.width),
            activation=self.activation,
            table_scale=self.width**0.5,
            scale=0.5**0.5,
        )

        def block(own: Tensors, x: Op, index: int) -> MatMul:
            gate = MatMul(x, own.linear([self.gate], [self.width], size))
            output = own.linear([self.output], [size], self.width)
            return MatMul(layer_input(gate, layer=index), output)

        def finish_layer(own: Tensors, x: Op, index: int) -> Op:
            norms = BlockNorms(on_output=self.output_norm)
            return norms.around(partial(block, index=index), own, x, scale=1)

        return LayerInputs(projected, finish_layer)
