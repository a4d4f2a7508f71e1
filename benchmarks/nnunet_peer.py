"""Trains the real nnU-Net for a given time on the CPU or a GPU, and scores fold 0 with `medtrain evaluate`.

It runs in an environment of its own, which holds both packages. nnU-Net's transformers, which need timm and
torchvision, are left out:

    python -m venv nnunet-env
    nnunet-env/bin/pip install --constraint constraints.txt . scikit-image SimpleITK scikit-learn pandas seaborn \\
        blosc2 tqdm
    nnunet-env/bin/pip install --no-deps nnunetv2==2.8.1 dynamic-network-architectures==0.4.4 acvl-utils==0.2.6 \\
        batchgenerators==0.25.5 batchgeneratorsv2==0.3.6
    rm -r nnunet-env/lib/python*/site-packages/nnunetv2/training/nnUNetTrainer/primus
    nnunet-env/bin/python benchmarks/nnunet_peer.py DATASET --out FOLDER --seconds 300 --configuration 2d

DATASET is in nnU-Net's layout and has a splits_final.json. Planning, preprocessing, augmentation, the training step,
prediction and post-processing are nnU-Net's own. Only its loop is replaced: the learning rate decays with the clock,
and no time goes to the validation patches after each epoch. Start-up is not timed.

nnU-Net's default plan fills a GPU, and a CPU takes few such steps in minutes. --gpu-memory, --width and --adam let it
take more and better ones. Runs that share --out share the preprocessing.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

DATASET_ID = 901


def link_dataset(source, raw, cases):
    """The dataset in a folder that nnU-Net can name, cut down to `cases` on each side of the split."""
    split = json.loads((source / "splits_final.json").read_text())[0]
    split = {side: split[side][:cases] for side in ("train", "val")}
    description = json.loads((source / "dataset.json").read_text())
    names, ending = split["train"] + split["val"], description["file_ending"]
    for name in names:
        images = [f"imagesTr/{name}_{int(channel):04d}{ending}" for channel in description["channel_names"]]
        for file in (*images, f"labelsTr/{name}{ending}"):
            (raw / file).parent.mkdir(parents=True, exist_ok=True)
            (raw / file).unlink(missing_ok=True)
            (raw / file).symlink_to(source / file)
    (raw / "dataset.json").write_text(json.dumps(description | {"numTraining": len(names)}))
    (raw / "splits_final.json").write_text(json.dumps([split]))


def plan_and_preprocess(options, preprocessed):
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.experiment_planners.residual_unets.residual_encoder_unet_planners import (
        ResEncUNetPlanner,
    )

    api.extract_fingerprint_dataset(DATASET_ID, num_processes=options.threads, clean=False, verbose=False)
    name = f"{'residual' if options.residual else 'plain'}-{options.gpu_memory:g}GB-{options.width}"
    planner_class = ResEncUNetPlanner if options.residual else ExperimentPlanner
    planner = planner_class(DATASET_ID, gpu_memory_target_in_gb=options.gpu_memory, plans_name=name)
    planner.UNet_base_num_features = options.width
    planner.plan_experiment()
    plans_file = preprocessed / f"{name}.json"
    plans = json.loads(plans_file.read_text())
    # Spacing and normalisation do not depend on the network's size, so all plans can use the same files.
    configuration = plans["configurations"][options.configuration]
    configuration["data_identifier"] = options.configuration
    configuration["batch_size"] = options.batch_size or configuration["batch_size"]
    plans_file.write_text(json.dumps(plans))
    finished = preprocessed / f"{options.configuration}.finished"
    if not finished.exists():
        api.preprocess_dataset(DATASET_ID, name, [options.configuration], [options.threads])
        finished.touch()
    return plans


def make_trainer(options, plans, description):
    import torch
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import (
        nnUNetTrainerNoMirroring,
    )
    from nnunetv2.training.nnUNetTrainer.variants.optimizer.nnUNetTrainerAdam import nnUNetTrainerAdam

    torch.set_num_threads(options.threads)
    os.environ |= {"nnUNet_n_proc_DA": str(options.workers)}  # Not earlier, since the planner fails on 0.
    trainer_class = nnUNetTrainerNoMirroring if options.no_mirroring else nnUNetTrainer
    plans = plans | {"continue_training": False}
    trainer = trainer_class(plans, options.configuration, 0, description, torch.device(options.device))
    if options.adam:
        trainer.initial_lr = options.adam
        trainer.configure_optimizers = lambda: nnUNetTrainerAdam.configure_optimizers(trainer)
    return trainer


def train(trainer, seconds, clock):
    """One epoch as long as the budget, and then what nnU-Net does at the end of its last."""
    import torch

    trainer.on_train_start()
    trainer.on_epoch_start()
    trainer.on_train_epoch_start()
    if trainer.device.type == "cuda":
        trainer.train_step(next(trainer.dataloader_train))  # It compiles the network, which counts as start-up.
    outputs, loading, started = [], 0.0, clock()
    while (elapsed := clock() - started) < seconds:
        trainer.lr_scheduler.step(elapsed / seconds * trainer.num_epochs)
        batch = next(trainer.dataloader_train)
        loading += clock() - started - elapsed
        outputs.append(trainer.train_step(batch))
    trainer.on_train_epoch_end(outputs)
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        trainer.on_validation_epoch_end([trainer.validation_step(next(trainer.dataloader_val))])
    trainer.on_epoch_end()
    trainer.on_train_end()
    return {"steps": len(outputs), "train_seconds": elapsed, "loading_seconds": loading}


def predict(trainer, raw, threads):
    """The folders of masks, as predicted and with the post-processing that nnU-Net picks on these same cases."""
    from nnunetv2.postprocessing.remove_connected_components import determine_postprocessing

    masks = Path(trainer.output_folder) / "validation"
    shutil.rmtree(masks, ignore_errors=True)
    trainer.perform_actual_validation()
    plans = trainer.plans_manager.plans
    determine_postprocessing(str(masks), str(raw / "labelsTr"), plans, trainer.dataset_json, threads)
    return {"as predicted": masks, "post-processed": masks / "postprocessed"}


def score(masks, raw, out):
    split = ["--split", raw / "splits_final.json"]
    command = [sys.executable, "-m", "medtrain", "evaluate", masks, raw / "labelsTr", *split, "--out", out]
    subprocess.run(command, check=True)
    summary = json.loads((out / "summary.json").read_text())
    return {"dice": summary["dice"]["mean"], "hd95_mm": summary["hd95_mm"]["mean"]}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="gets nnU-Net's folders, and a line in results.jsonl")
    parser.add_argument("--seconds", type=float, default=300, help="of training")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="count the trainer's CPU seconds, on a busy machine")
    parser.add_argument("--configuration", choices=("2d", "3d_fullres"), default="3d_fullres")
    parser.add_argument("--no-mirroring", action="store_true", help="for labels that tell left from right")
    parser.add_argument("--residual", action="store_true", help="the residual encoder")
    parser.add_argument("--gpu-memory", type=float, default=8, metavar="GB", help="what nnU-Net's planner aims at")
    parser.add_argument("--width", type=int, default=32, help="features at full resolution")
    parser.add_argument("--batch-size", type=int, help="in place of the planned one")
    parser.add_argument("--adam", type=float, metavar="RATE", help="nnUNetTrainerAdam's optimiser in place of SGD")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--workers", type=int, default=0, help="augmentation processes; 0 augments between steps")
    parser.add_argument("--cases", type=int, help="use only this many on each side of the split")
    parser.add_argument("--only-train", action="store_true", help="stop when the model is saved")
    return parser.parse_args()


def main():
    options = arguments()
    source = options.dataset.resolve()
    name = f"Dataset{DATASET_ID}_{source.name}"
    home = options.out.resolve() / (f"{source.name}-{options.cases}" if options.cases else source.name)
    # nnU-Net reads some of these when it is imported.
    os.environ |= {f"nnUNet_{kind}": str(home / kind) for kind in ("raw", "preprocessed", "results")}
    os.environ |= {"nnUNet_n_proc_DA": str(options.threads), "nnUNet_def_n_proc": str(options.threads)}
    raw = home / "raw" / name
    link_dataset(source, raw, options.cases)

    plans = plan_and_preprocess(options, home / "preprocessed" / name)
    trainer = make_trainer(options, plans, json.loads((raw / "dataset.json").read_text()))
    planned = trainer.configuration_manager
    result = vars(options) | {"patch_size": planned.patch_size, "batch_size": planned.batch_size}
    clock = time.process_time if options.cpu_time else time.perf_counter
    result |= train(trainer, options.seconds, clock) | {"model": trainer.output_folder_base}
    if not options.only_train:
        for kind, masks in predict(trainer, raw, options.threads).items():
            result[kind] = score(masks, raw, Path(trainer.output_folder) / "scores" / kind)
    with (options.out / "results.jsonl").open("a") as results:
        print(json.dumps(result, default=str), file=results)
    print(json.dumps(result, default=str, indent=2))


if __name__ == "__main__":
    main()
