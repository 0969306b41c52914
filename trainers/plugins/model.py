"""A plug-in changes the matmuls of some linear layers, or the model in any other way."""

from torch import Tensor, nn

from autotune.schema.run import Run
from autotune.schema.technique import Technique

from ..model import Decoder, Layer, matrix_name
from ..subclassing import change_class


class TechniqueLinear(nn.Linear):
    """This linear layer multiplies as a plug-in's technique says."""

    technique: Technique

    def forward(self, x: Tensor) -> Tensor:
        """Return the technique's product, plus any bias."""
        product: Tensor = self.technique.matmul(x, self.weight)
        return product if self.bias is None else product + self.bias


def apply_technique(decoder: Decoder, run: Run) -> None:
    """Apply `recipe.technique` to the decoder."""
    name = run.recipe.technique
    if name is None:
        return
    technique, description = run.problem.plugin(name).technique, run.problem.technique(name)
    if type(technique).matmul is not Technique.matmul:
        for layer in decoder.modules_of(Layer):
            for path, module in layer.named_modules():
                if isinstance(module, nn.Linear) and description.changes(matrix_name(path)):
                    change_class(module, TechniqueLinear).technique = technique
    technique.change_model(decoder, run)
