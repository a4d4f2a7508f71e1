"""What the console says at the end of a run."""

import torch
from jobs import component, summary


class Always(torch.nn.Conv3d):
    """Gives every voxel one class, however it is trained."""

    def __init__(self, in_channels, out_channels, index):
        super().__init__(in_channels, out_channels, 1)
        self.index = index

    def forward(self, image):
        logits = super().forward(image).tanh()
        return logits + 9 * (torch.arange(logits.shape[1]) == self.index).view(1, -1, 1, 1, 1)


def test_a_label_that_is_never_found_is_named(train, capsys):
    run = train(*component("model", f"{__name__}.Always", index=1), "trainer.max_steps=1")
    _mean, _found, missed = summary(run)["dice"]
    assert f"The network found {missed} in none of the validation cases" in capsys.readouterr().out
