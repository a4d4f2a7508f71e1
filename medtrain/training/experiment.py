"""Everything that is settled before a network is built: the data, the split, the plan and the resolved config."""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from medtrain import console
from medtrain.config.compose import resolve
from medtrain.config.schema import Config, DataConfig
from medtrain.datasets.check import check_dataset
from medtrain.datasets.dataset import Dataset, Split
from medtrain.datasets.synthetic import ensure_dataset
from medtrain.distributed.world import World
from medtrain.imaging.nifti import ReadOptions
from medtrain.patches.cache import CaseCache, cache_root
from medtrain.planning.plan import Plan
from medtrain.training.agreement import data_fingerprint, require_same, shared_settings, versions


@dataclass(frozen=True)
class Experiment:
    config: Config
    """With the plan's values filled in and the components resolved."""
    dataset: Dataset
    split: Split
    plan: Plan
    cache: CaseCache

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions.of(self.config.data)


def open_dataset(config: DataConfig, threads: int) -> Dataset:
    """The checked dataset, generated first if the config names none."""
    cache = cache_root(config)
    root = Path(config.root) if config.root else ensure_dataset(cache, config.synthetic)
    return check_dataset(root, config, cache, threads)


def open_dataset_together(config: Config, world: World) -> Dataset:
    """The dataset, once it is clear that all ranks have the same versions, config and data."""
    data = config.data
    require_same("versions", versions(), world)
    require_same("config", shared_settings(config), world)
    dataset = world.host_leader_first(lambda: open_dataset(data, world.cores * world.ranks_on_host))
    require_same("data", data_fingerprint(dataset, dataset.splits[data.fold]), world)
    for warning in dataset.warnings if data.root else ():
        console.warn(warning)
    return dataset


def set_up(config: Config, dataset: Dataset, plan: Plan, world: World) -> Experiment:
    """Fill the cache on each host."""
    split = dataset.splits[config.data.fold]
    cache = CaseCache(dataset, plan, cache_root(config.data), ReadOptions.of(config.data))
    if world.leads_host:
        cache.fill(dict.fromkeys(split.train + split.val), world.cores * world.ranks_on_host)
    world.barrier()
    return Experiment(with_plan(config, plan), dataset, split, plan, cache)


def with_plan(config: Config, plan: Plan) -> Config:
    """`config` with the plan's value for each setting that was left unset."""
    config = deepcopy(config)
    stored = plan.to_json()
    for section, names in (
        (config.data, ("spacing", "patch_size", "foreground_share", "mirror_axes", "activation")),
        (config.trainer, ("batch_size", "max_steps", "steps_per_epoch")),
    ):
        for name in names:
            if getattr(section, name) is None:
                setattr(section, name, stored[name])
    if config.trainer.precision == "auto":
        config.trainer.precision = plan.precision
    if config.validation.every_steps is None:
        config.validation.every_steps = plan.validate_every
    return resolve(config, plan.variables())
