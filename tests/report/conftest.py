import pytest
from report_runs import make_dataset, train


@pytest.fixture(scope="session")
def marked_dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="session")
def marked_folds(tmp_path_factory, marked_dataset):
    """Two trained folds of three cases each. Tests copy what they change."""
    folder = tmp_path_factory.mktemp("folds")
    return [train(folder / f"fold-{fold}", marked_dataset, f"data.fold={fold}") for fold in range(2)]
