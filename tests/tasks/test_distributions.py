import pytest
import torch

from manyheads.tasks.distributions import Categorical, FewClasses, Gaussian


@pytest.mark.parametrize("distribution", [Categorical(), FewClasses(), Gaussian()])
def test_sampled_gradients_have_the_curvature_of_the_divergence(distribution):
    outputs = torch.tensor([[1.0, -0.5, 0.2]])
    curvature = torch.autograd.functional.hessian(
        lambda moved: distribution.divergence(outputs, moved).sum(), outputs
    )
    gradients = distribution.sampled_gradient(outputs.repeat(50_000, 1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        gradients.T @ gradients / len(gradients), curvature.reshape(3, 3), atol=0.01, rtol=0
    )
