import itertools

import numpy as np
import pytest

from medtrain.datasets.declarations import Declaration, declared_labels, parse_labels
from medtrain.errors import UserError
from medtrain.imaging.labels import LabelSet


def parsed(labels, order=None, ignore=None):
    return parse_labels(Declaration("dataset.json", labels, order), ignore)


@pytest.mark.parametrize(
    "labels",
    [
        {"2": "Tumour é", "0": "background", "1": "Liver"},
        {"background": 0, "Liver": 1, "Tumour é": 2},
        {"Clear Label": "0", " Liver ": "1", "Tumour é": [2.0]},
        ["background", "Liver", "Tumour é"],
    ],
)
def test_every_spelling_of_plain_labels(labels):
    assert parsed(labels) == LabelSet({"Liver": (1,), "Tumour é": (2,)}, (1, 2))


@pytest.mark.parametrize(
    ("labels", "order"),
    [
        ({"background": 0, "whole": [1, 2, 4], "core": [1, 4], "enhancing": 4, "ignore": 5}, [2, 1, 4]),
        ({"enhancing": 4, "core": [1, 4], "whole": [1, 2, 4], "Ignore": 5}, None),
    ],
)
def test_nested_regions_paint_back_the_values_they_came_from(labels, order):
    label_set, truth = parsed(labels, order), np.array([0, 1, 2, 4])
    regions = np.array([np.isin(truth, values) for values in label_set.structures.values()])
    np.testing.assert_array_equal(label_set.decode(regions, "sigmoid"), truth)
    assert label_set.ignore == 5


def test_regions_class_order_decides_the_painted_value():
    assert parsed({"kidneys": [1, 2]}, [2]).painted == (2,)


@pytest.mark.parametrize(
    "regions",
    [
        {"tumour": [2], "kidney": [1, 2]},
        {"enhancing": [4], "core": [1, 4], "whole": [1, 2, 4]},
        {"a": [1, 2], "b": [2, 3]},
        {"tumour": [2], "masses": [2, 3], "kidney": [1, 2, 3], "vein": [4]},
    ],
)
def test_no_order_of_regions_and_no_painted_value_loses_a_label(regions):
    truth = np.array([0, *sorted(set().union(*regions.values()))])
    for names in itertools.permutations(regions):
        for order in itertools.product(*(regions[name] for name in names)):
            labels = parsed({name: regions[name] for name in names}, list(order))
            assert tuple(labels.structures) == names, "the outputs of a stored network keep their meaning"
            found = np.array([np.isin(truth, values) for values in labels.structures.values()])
            np.testing.assert_array_equal(labels.decode(found, "sigmoid"), truth)


def test_settings_win_over_the_dataset():
    own = Declaration("dataset.json", {"a": 1, "b": 2, "ignore": 3})
    assert declared_labels(own, {"both": [1, 2]}, None) == LabelSet({"both": (1, 2)}, (1,), 3)
    assert declared_labels(own, {"all": [1, 2, 3]}, None).ignore is None
    assert declared_labels(own, None, 2) == LabelSet({"a": (1,)}, (1,), 2)
    assert declared_labels(Declaration("dataset.json", "broken"), {"a": 1}, None) == LabelSet({"a": (1,)}, (1,))
    with pytest.raises(UserError, match="ignore_label is 0"):
        declared_labels(own, None, 0)


@pytest.mark.parametrize(
    ("labels", "order", "cause"),
    [
        ({"background": 0}, None, "nothing to segment"),
        ({"background": 1, "a": 2}, None, "background is 0"),
        ({"a": [0, 1]}, None, "background is 0"),
        ({"a": 1.5}, None, "whole number"),
        ({"a": True}, None, "whole number"),
        ({"a": 1, "b": 1}, None, "both 'a' and 'b'"),
        ({"1": "a", "2": "a"}, None, "two labels named 'a'"),
        ({"1": " "}, None, "no name"),
        ({"a": 1, "ignore": [2, 3]}, None, "several values"),
        ({"a": [1, 2], "b": 2}, [1], "one value for each"),
        ({"a": [1, 2], "b": 2}, [1, 3], "paints 'b' as 3"),
    ],
)
def test_faults_in_a_declaration(labels, order, cause):
    with pytest.raises(UserError, match=rf"dataset\.json.*{cause}"):
        parsed(labels, order)
