"""`KNNField`: the paper's nearest-neighbour estimator, to the letter or refined."""

from torchvf.fields.estimator import Estimate, Estimator
from torchvf.fields.knn_tuning import estimate_patches
from torchvf.fields.preparation import Prepared
from torchvf.fields.tuning import Rehearsal


class KNNField(Estimator):
    """A vector field from the velocities of neighbouring samples."""

    def _estimate(self, prepared: Prepared, rehearsal: Rehearsal) -> Estimate:
        return estimate_patches(prepared, rehearsal, self.seed)
