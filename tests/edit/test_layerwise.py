from dataclasses import replace

import torch

from manyheads.edit.calibration.batches import Split
from manyheads.edit.fit.layerwise import LayerTarget, refit_output
from manyheads.models.batch import Example
from manyheads.models.hooks.attention_call import catching

from support.tiny import tiny_hooked


def test_a_token_that_has_become_a_sink_does_not_spoil_the_repair_of_the_others():
    """The layer's output matrix is halved, and one token's stream is a thousand times too large."""
    with tiny_hooked("llama") as hooked, torch.no_grad():
        layer = hooked.layers[1]
        ids = torch.randint(3, 500, (4, 64), generator=torch.Generator().manual_seed(0))
        [batch] = hooked.batches([Example(row) for row in ids.tolist()])
        with catching(layer) as intact:
            hooked.outputs(batch)
        target = LayerTarget.of(intact, batch.queries(layer)[1])
        expected = layer.out.weight.clone()

        layer.out.weight /= 2
        edited = replace(intact, stream=intact.stream.clone(), output=intact.output / 2)
        edited.stream[0, 7] *= 1000
        sample = edited, target.without_new_sinks(edited)
        refit_output(layer, Split([sample], [sample]))

        assert (sample[1].weight == 0).nonzero().tolist() == [[0, 7, 0]]
        assert (layer.out.weight - expected).norm() < 0.01 * expected.norm()
