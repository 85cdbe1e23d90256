import torch

from manyheads.edit.calibration.collages import collages
from manyheads.models.batch import Example


def plain_images(shape=(3, 16, 24)):
    return [Example([0], label=index, media=torch.full(shape, float(index))) for index in range(3)]


def test_a_collage_is_one_image_with_a_rectangle_of_another_on_it():
    for collage in collages(plain_images(), 20, seed=0):
        assert collage.media.shape == (3, 16, 24)
        assert collage.label is None
        colours, counts = collage.media.flatten(1).unique(dim=1, return_counts=True)
        assert colours.shape[1] == 2
        assert 1 / 16 <= counts.min() / counts.sum() <= 9 / 16


def test_collages_follow_the_seed_and_leave_their_sources_alone():
    images = plain_images()
    first, again, other = (collages(images, 2, seed)[-1].media for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert [image.media.unique().tolist() for image in images] == [[0], [1], [2]]
