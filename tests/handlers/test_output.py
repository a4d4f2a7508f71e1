"""`engine.state.output`, as users' handlers and MONAI's read it."""

import copy
import pickle
from collections.abc import MutableMapping, Sequence

import pytest
import torch
from ignite.utils import convert_tensor
from monai.handlers import from_engine

from medtrain.handlers.output import EngineOutput

LABEL = torch.arange(6).view(3, 2)
USES_OF_A_DICT = {
    "type": lambda output: (isinstance(output, dict), isinstance(output, MutableMapping), isinstance(output, Sequence)),
    "iteration": lambda output: (list(output), len(output), [name for name, _ in output.items()], list(output.keys())),
    "look-up": lambda output: ("loss" in output, 0 in output, output.get("loss"), output.get("dice", 1), output.get(0)),
    "unpacking": lambda output: ({**output}, dict(output), "{loss}".format(**output), list(output.values())),
    "merging": lambda output: (output | {"dice": 1}, {"dice": 1} | output, output == dict(output)),
    "update": lambda output: (output.update(dice=1), output.setdefault("step", 2), output.__setitem__("loss", 3)),
    "removal": lambda output: (output.pop("label"), output.pop("dice", None), output.__delitem__("loss")),
    "clear": lambda output: (output.clear(), bool(output)),
    "copies": lambda output: [each.pop("loss") for each in (output.copy(), copy.copy(output), copy.deepcopy(output))],
    "pickle": lambda output: pickle.loads(pickle.dumps(output)),
    "ignite": lambda output: convert_tensor(EngineOutput(label=output["label"]), "cpu"),
}


@pytest.mark.parametrize("use", USES_OF_A_DICT.values(), ids=USES_OF_A_DICT)
def test_the_output_does_what_a_dict_does(use):
    ours, plain = EngineOutput(label=LABEL, loss=0.5), {"label": LABEL, "loss": 0.5}
    assert repr(use(ours)) == repr(use(plain))
    assert repr(ours) == repr(plain)


def test_an_index_gives_a_sample():
    output = EngineOutput(label=LABEL, loss=0.5)
    output["pred"] = -LABEL
    assert (output[1]["loss"], output[1]["label"].tolist(), output[-1]["pred"].tolist()) == (0.5, [2, 3], [-4, -5])
    assert EngineOutput(label=torch.zeros(0, 3), loss=0.5)[0] == {"label": None, "loss": 0.5}
    with pytest.raises(IndexError):
        output[3]
    with pytest.raises(KeyError):
        output["dice"]


def test_from_engine_finds_monais_list_of_samples():
    output = EngineOutput(label=LABEL, loss=0.5)
    assert from_engine(["loss"], first=True)(output) == 0.5
    assert [row.tolist() for row in from_engine(["label"])(output)] == LABEL.tolist()
