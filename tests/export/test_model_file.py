"""A model file stands in for its run, says nothing of its cases, and is safe to open."""

import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from exported_runs import UNET, files_in, save_noise, untrained_run
from plans import small_plan

import medtrain
from medtrain import cli
from medtrain.datasets.splits.history import read_history, trained_on
from medtrain.datasets.splits.split_file import names_in, read_splits
from medtrain.export.exporting import export
from medtrain.inference.trained import open_runs
from medtrain.planning.source import open_source
from medtrain.runs.folder import RunDir
from medtrain.runs.weights import read_weights

STORED = Path(__file__).parents[1] / "stored"
SCANS = STORED / "format-2/data/imagesTr"
ON_A_CPU = {"device": "cpu", "threads": 1}


class Unusual(torch.nn.Module):
    """With tied weights, one that is not contiguous, and state that is no tensor."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first = self.again = torch.nn.Conv3d(in_channels, out_channels, 1)
        self.mixing = torch.nn.Parameter(torch.randn(out_channels, out_channels).T)
        self.gain = torch.rand(()).item()

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]

    def forward(self, image):
        return torch.einsum("nc...,cd->nd...", self.again(image), self.mixing) * self.gain


def entries(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def exported(run, out, **options):
    export(run, out, "model", **options)
    return out


def assert_same_model(found, expected, scan, **options):
    ours, theirs = (medtrain.Predictor(each, device="cpu", **options) for each in (found, expected))
    assert ours.model == theirs.model
    ours, theirs = (each.segment(scan, probabilities=True) for each in (ours, theirs))
    np.testing.assert_array_equal(ours.probabilities.dataobj, theirs.probabilities.dataobj)
    np.testing.assert_array_equal(ours.mask.dataobj, theirs.mask.dataobj)
    assert (ours.expected_dice, ours.warnings) == (theirs.expected_dice, theirs.warnings)


@pytest.fixture(scope="module")
def model(smoke_run, tmp_path_factory):
    return exported(smoke_run, tmp_path_factory.mktemp("model") / "shared" / "model.zip")


@pytest.fixture
def folds(tmp_path):
    for fold in range(2):
        untrained_run(tmp_path / f"study/fold-{fold}", small_plan(spacing=(1, 1, 1 + fold)), seed=fold)
    return tmp_path / "study"


def test_the_stored_file_predicts_its_masks(tmp_path):
    """`tests/stored` is what each format looks like. A released one must never be made again."""
    kept = sorted((STORED / "model-file-1/masks").iterdir())
    scans = [path for path in SCANS.iterdir() if path.name.startswith(tuple(mask.name[:10] for mask in kept))]
    medtrain.predict(STORED / "model-file-1/model.zip", scans, tmp_path, **ON_A_CPU)
    for mask in kept:
        made, expected = (nib.load(path).get_fdata() for path in (tmp_path / mask.name, mask))
        assert expected.any()
        assert (made == expected).mean() > 0.999
    again = exported(STORED / "model-file-1/model.zip", tmp_path / "again.zip")
    assert "**Authors:** medtrain's tests" in entries(again)["README.md"].decode()


def test_it_is_the_same_model_as_its_run_also_when_zipped_anew_or_unpacked(smoke_run, model, tmp_path):
    scan = save_noise(tmp_path / "scan.nii", (14, 17, 9, 2))
    assert_same_model(model, smoke_run, scan)
    assert_same_model(zipped(tmp_path / "Again.ZIP", entries(model) | {"notes.txt": b"Hello"}), smoke_run, scan)
    shutil.unpack_archive(model, tmp_path / "unpacked")
    assert_same_model(tmp_path / "unpacked", smoke_run, scan)
    assert exported(model, tmp_path / "copy.zip").read_bytes() == model.read_bytes()
    assert list(model.parent.iterdir()) == [model]


def test_it_holds_no_pickle_no_case_name_and_no_path(smoke_run, model):
    files, run = entries(model), RunDir(smoke_run)
    assert {Path(name).suffix for name in files} == {".json", ".yaml", ".md", ".safetensors", ""}
    torch.testing.assert_close(safetensors.torch.load(files["model.safetensors"]), read_weights(smoke_run))
    (own,) = trained_on(run)
    root = yaml.safe_load(run.config.read_text())["data"]["root"] or smoke_run.parent
    private = [*names_in(read_splits(run.split)), *own.hashes["name"], *own.hashes["subject"]]
    assert private
    assert [
        text for text in [*private, root, smoke_run.parent, sys.prefix] if str(text).encode() in model.read_bytes()
    ] == []


@pytest.mark.parametrize(
    ("pattern", "is_kept"),
    [("{case}/anat/t1.nii.gz", True), ("ward_7/{case}.nii.gz", False), ("{case}/as-in-Meier.nii.gz", False)],
)
def test_a_pattern_goes_along_unless_it_names_a_folder_or_a_case(tmp_path, pattern, is_kept):
    run = untrained_run(tmp_path / "run", small_plan(), data={"images": {"MRI": pattern}})
    (run / "split.json").write_text('[{"train": ["Meier"], "val": ["1"]}]')
    (opened,) = open_runs(exported(run, tmp_path / "model.zip"))
    assert opened.config.data.images == ({"MRI": pattern} if is_kept else None)


def test_a_cross_validation_is_one_file_whose_folds_can_be_named(folds, tmp_path):
    scan, model = save_noise(tmp_path / "scan.nii", (9, 11, 9)), exported(folds, tmp_path / "model.zip")
    assert_same_model(model, folds, scan)
    sent_to_a_rank = pickle.loads(pickle.dumps(open_runs(model)[1]))
    torch.testing.assert_close(read_weights(sent_to_a_rank.weights), read_weights(folds / "fold-1"))
    assert_same_model(model / "fold-1", folds / "fold-1", scan)
    assert_same_model(exported(model, tmp_path / "one.zip", fold=1), folds / "fold-1", scan)
    for whole in (folds, model):
        assert open_source(str(whole)).plan.spec.spacing == (1, 1, 1)
        torch.testing.assert_close(read_weights(whole), read_weights(folds / "fold-0"))

    lacking = {name: content for name, content in entries(model).items() if not name.startswith("fold-1/")}
    with pytest.raises(medtrain.UserError, match="lacks fold-1"):
        medtrain.Predictor(zipped(tmp_path / "lacking.zip", lacking))
    (folds / "fold-0").rename(folds / "fold-2")
    partial = exported(folds, tmp_path / "partial.zip", accept="missing_fold")
    assert medtrain.Predictor(partial).model == medtrain.Predictor(model).model
    assert "voxels of 1×1×2 or 1×1×1 mm" in entries(partial)["README.md"].decode()
    assert r"| missing\_fold | 1 |" in entries(partial)["README.md"].decode()


def test_a_users_network_needs_trust_and_keeps_all_its_state(tmp_path):
    run = untrained_run(tmp_path / "run", small_plan(), {"_target_": f"{__name__}.Unusual"})
    model = exported(run, tmp_path / "model.zip", trust_code=True)
    with pytest.raises(medtrain.UserError, match="could run any code"):
        medtrain.Predictor(model)
    assert_same_model(model, run, save_noise(tmp_path / "scan.nii", (9, 9, 9)), trust_code=True)


def test_evaluate_takes_its_labels_and_leaves_out_the_scans_that_trained_it(tmp_path):
    run = shutil.copytree(STORED / "format-2/run", tmp_path / "run")
    model = exported(run, tmp_path / "model.zip")
    medtrain.predict(model, SCANS, tmp_path / "masks", **ON_A_CPU)
    (split, *_), labels = read_splits(run / "split.json"), list(open_runs(run)[0].spec.labels.structures)
    for names in (model, None):
        scored = medtrain.evaluate(tmp_path / "masks", SCANS.parent, names=names)
        assert (list(scored["dice"])[1:], scored["cases_leaked"]) == (labels, sorted(split.train))


def test_fine_tuning_starts_from_it_and_knows_its_training_scans(smoke_run, model, train):
    (known,) = read_history(None, str(model)).inherited
    assert known.hashes["scan"] == trained_on(RunDir(smoke_run))[0].hashes["scan"] != frozenset()
    tuned = train(f"trainer.init_from={model}", "trainer.max_steps=1", "optimizer.lr=0")
    parameters = [name for name, tensor in read_weights(model).items() if tensor.ndim > 1]
    torch.testing.assert_close(*([read_weights(each)[name] for name in parameters] for each in (tuned, smoke_run)))


def test_the_card_tells_of_the_run_and_keeps_text_as_text(finished_run, tmp_path):
    finding = {"code": "leaked_case", "severity": "accepted", "case": "Meier", "message": "Meier", "remedy": ""}
    (finished_run / "findings.json").write_text(json.dumps([finding]))
    (tmp_path / "terms.txt").write_bytes("Nur für die Forschung.\r\n".encode("cp1252"))
    stated = [
        "--authors",
        "$A. <script>",
        "--intended-use",
        "Research\n# only",
        "--license-file",
        tmp_path / "terms.txt",
    ]
    command = ["export", finished_run, "--format", "model", "--out", tmp_path / "model.zip", *stated]
    assert cli.run(list(map(str, command))) == 0
    export(tmp_path / "model.zip", tmp_path / "bundle", "bundle")

    files, bundle = entries(tmp_path / "model.zip"), files_in(tmp_path / "bundle")
    summary, run = json.loads((finished_run / "summary.json").read_text()), open_runs(finished_run)[0]
    trained = len(read_splits(finished_run / "split.json")[0].train)
    for card in (files["README.md"].decode(), bundle["docs/README.md"].decode()):
        assert r"**Authors:** \$A. &lt;script&gt;" in card
        assert r"**Intended use:** Research \# only" in card
        assert f"trained on {trained} scans." in card
        assert f"| Voxel size in mm | {run.profile.spacing[0]} × " in card
        assert f"| mean | {summary['dice']['mean']:.3f}" in card
        assert r"| leaked\_case | 1 |" in card
        assert f"monai {summary['versions']['monai']}" in card
        assert "Meier" not in card
    assert files["LICENSE"].decode() == bundle["LICENSE"].decode() == "Nur für die Forschung.\n"
    assert json.loads(bundle["configs/metadata.json"])["authors"] == "\N{FULLWIDTH DOLLAR SIGN}A. <script>"


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_a_card_has_the_intervals_and_chooses_no_licence(tmp_path, stored):
    run = shutil.copytree(STORED / stored / "run", tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    summary["intervals"]["dice"]["mean"] = [0.25, 0.75]
    (run / "summary.json").write_text(json.dumps(summary | {"cases_also_trained_on": 2}))
    files = entries(exported(run, tmp_path / "model.zip"))
    assert f"| mean | {summary['dice']['mean']:.3f} [0.250, 0.750] |" in files["README.md"].decode()
    assert b"so this is no test" in files["README.md"]
    assert files["LICENSE"].startswith(b"No licence is given")


def test_no_file_is_replaced(smoke_run, model, tmp_path):
    with pytest.raises(medtrain.UserError, match="exists"):
        exported(smoke_run, model)
    with pytest.raises(medtrain.UserError, match=r"ends in \.zip"):
        exported(smoke_run, tmp_path / "model")


def with_spec(**changes):
    def changed(files):
        plan = json.loads(files["plan.json"])
        return {"plan.json": json.dumps(plan | {"spec": plan["spec"] | changes})}

    return changed


def with_network(**changes):
    def changed(files):
        config = yaml.safe_load(files["config.yaml"])
        return {"config.yaml": yaml.safe_dump(config | {"model": UNET | changes})}

    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"format.json": '{"format": 2}'}, "Upgrade medtrain"),
        (lambda _: {"../beside.txt": ""}, "leads out"),
        (lambda _: {"README.md": bytes(2**25)}, "too large"),
        (lambda _: {"model.safetensors": bytes(2**25)}, "too large"),
        (lambda _: {f"{number}": "" for number in range(1001)}, "over 1000 entries"),
        (lambda _: {f"{number:60000}": "" for number in range(20)}, "list of entries is too long"),
        (lambda files: {"model.safetensors": b"\xff" * 8 + files["model.safetensors"][8:]}, "is damaged"),
        (lambda files: {"model.safetensors": files["model.safetensors"][:-4]}, "is damaged"),
        (lambda _: {"plan.json": "{"}, "not valid JSON"),
        (with_spec(patch_size=[2048] * 3), "its patch"),
        (with_spec(mirror_axes=["left-right"] * 40), "repeats"),
        (with_network(channels=[60_000, 60_000]), "its weights have"),
        (with_network(num_res_units=60_000), "far more layers"),
        (with_network(num_res_units=10**9), "an argument above"),
    ],
)
def test_a_damaged_or_oversized_file_is_refused(model, tmp_path, change, message):
    files = entries(model)
    spoiled = zipped(tmp_path / "spoiled.zip", files | change(files))
    for opening in (medtrain.Predictor, lambda path: open_source(str(path))):
        with pytest.raises(medtrain.UserError, match=message):
            opening(spoiled)
    assert list(tmp_path.iterdir()) == [spoiled]
    assert torch.is_grad_enabled()


def test_an_edited_file_gives_a_message_or_an_export(model, tmp_path):
    files = entries(model)
    with pytest.raises(medtrain.UserError, match="only the weights that were exported"):
        exported(model, tmp_path / "best.zip", weights="best")
    config = yaml.safe_dump(yaml.safe_load(files["config.yaml"]) | {"data": 3})
    with pytest.raises(medtrain.UserError, match="no settings under data"):
        exported(zipped(tmp_path / "a.zip", files | {"config.yaml": config}), tmp_path / "b.zip")
    hashes = files["trained_on.json"].replace(b'"scan": [', b'"scan": [1,')
    again = exported(zipped(tmp_path / "c.zip", files | {"trained_on.json": hashes}), tmp_path / "d.zip")
    assert b'"1"' in entries(again)["trained_on.json"]


def test_no_flipped_or_missing_byte_gives_another_model(model, tmp_path):
    content, expected, refused = model.read_bytes(), medtrain.Predictor(model).model, 0
    places = np.random.default_rng(0).integers(-1500, 6000, 60)
    for number, place in enumerate([*places, len(content) // 2]):
        spoiled = bytearray(content)
        spoiled[place] ^= 0x5A
        (path := tmp_path / f"{number}.zip").write_bytes(spoiled if number % 10 != 9 else content[:place])
        try:
            assert medtrain.Predictor(path).model == expected
        except medtrain.UserError:
            refused += 1
    assert refused > 30


def test_a_zipped_run_folder_is_not_unpickled(smoke_run, model, tmp_path):
    with pytest.raises(medtrain.UserError, match="is not a model file"):
        medtrain.Predictor(zipped(tmp_path / "run.zip", files_in(smoke_run), zipfile.ZIP_STORED))
    files = entries(model) | {"model.pt": (smoke_run / "model.pt").read_bytes()}
    del files["model.safetensors"]
    with pytest.raises(medtrain.UserError, match=r"lacks model\.safetensors"):
        medtrain.Predictor(zipped(tmp_path / "pickled.zip", files))


@pytest.mark.parametrize(
    "network",
    [
        {"_target_": "monai.networks.nets.SegResNet"},
        {"_target_": "monai.networks.nets.SwinUNETR", "feature_size": 12},
        {"_target_": "monai.networks.nets.UNETR", "hidden_size": 24, "mlp_dim": 24, "feature_size": 2},
    ],
)
def test_the_limits_let_other_networks_pass(tmp_path, network):
    run = untrained_run(tmp_path / "run", small_plan(patch_size=(32, 32, 32)), network)
    assert medtrain.Predictor(exported(run, tmp_path / "model.zip")).model == medtrain.Predictor(run).model
