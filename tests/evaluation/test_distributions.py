import pytest
import torch

from manyheads.evaluation.distributions import Categorical, FewClasses, Gaussian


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


@pytest.mark.parametrize("classes", [3, 100_000])
def test_the_divergences_gradient_is_autograds(classes):
    reference, outputs = torch.randn(2, 5, classes, generator=torch.Generator().manual_seed(0))
    expected = torch.func.grad(lambda moved: Categorical().divergence(reference, moved).sum())(outputs)
    torch.testing.assert_close(Categorical().divergence_gradient(reference, outputs), expected)
