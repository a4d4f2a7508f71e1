"""The scales at which a run can be planned, from seconds on a CPU to days on GPUs. One table serves all devices."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Recipe:
    fewest_steps: int
    """A time budget takes the largest recipe that gets this many steps."""
    features: tuple[int, ...]
    """Per level; a small patch uses only the first few."""
    patch_voxels: int
    scan_voxels: float
    """Training at this scale can learn scans of about this size. Larger ones are coarsened, if their labels allow."""
    step_voxels: int = 0
    """A batch holds about this many voxels, and at least two patches."""
    largest_batch: int = 32
    patch_covers_volume: bool = False
    steps: int = 1000
    """The length of a run that nothing else has given one."""
    steps_per_epoch: int | None = None
    """`None` is one patch per training case."""
    validations: int = 4
    fully_augmented_from_steps: float = math.inf
    strongest_augmentation: float = 1.0
    """Above a half, augmentation also turns the body upside down, which a short run has no time to learn."""

    # The rest is for the planned network alone.
    depths: tuple[int, ...] = ()
    learning_rate: float = 0.004
    weight_decay: float = 0.05
    whole_scan_voxels: int = 0
    """A patch may be this large if it then shows most of a scan."""
    slice_pixels: int | None = None
    """The size of a 2D patch. `None` where there is the time for 3D, whatever the slices' thickness."""
    full_resolution: bool = False
    """Whether the first level runs at the image's resolution, and not at half of it."""


_SECONDS = Recipe(
    fewest_steps=0,
    features=(16, 32, 64, 96),
    depths=(1, 2, 2, 2),
    patch_voxels=24 * 24 * 32,
    whole_scan_voxels=32 * 32 * 48,
    slice_pixels=64**2,
    step_voxels=2**16,
    scan_voxels=2**18,
    strongest_augmentation=0.5,
)
_MINUTES = Recipe(
    fewest_steps=1_000,
    features=(24, 48, 64, 96),
    depths=(1, 2, 2, 2),
    patch_voxels=24 * 24 * 32,
    whole_scan_voxels=32 * 32 * 48,
    slice_pixels=64**2,
    step_voxels=5 * 24 * 24 * 32,
    scan_voxels=3 * 2**18,
    steps=2_500,
    strongest_augmentation=0.5,
    weight_decay=0.3,
)
_AN_HOUR = Recipe(
    # On ACDC it draws level here with the smaller recipe, which gains nothing from more time.
    fewest_steps=3_000,
    features=(32, 64, 96, 128, 192),
    depths=(2, 2, 2, 2, 2),
    learning_rate=0.002,
    weight_decay=0.2,
    patch_voxels=32 * 32 * 48,
    whole_scan_voxels=48 * 48 * 64,
    slice_pixels=96**2,
    step_voxels=3 * 2**16,
    scan_voxels=2**21,
)
_MINUTES_ON_A_GPU = Recipe(
    fewest_steps=10_000,
    features=(48, 96, 192, 256, 320),
    depths=(2, 4, 4, 4, 4),
    learning_rate=0.001,
    patch_voxels=96**3,
    slice_pixels=256**2,
    step_voxels=2**20,
    scan_voxels=2**23,
    patch_covers_volume=True,
    steps_per_epoch=250,
    validations=10,
    fully_augmented_from_steps=10_000,
)
_HOURS_ON_A_GPU = Recipe(
    fewest_steps=20_000,
    features=(32, 64, 128, 256, 320, 320),
    depths=(2, 6, 8, 12, 12, 12),
    learning_rate=0.001,
    full_resolution=True,
    patch_voxels=128**3,
    step_voxels=8 * 128**3,
    largest_batch=8,
    scan_voxels=math.inf,
    patch_covers_volume=True,
    steps_per_epoch=250,
    validations=20,
    fully_augmented_from_steps=10_000,
)
_PLANNED_LADDER = [_SECONDS, _MINUTES, _AN_HOUR, _MINUTES_ON_A_GPU, _HOURS_ON_A_GPU]

# Other networks run their first level at full resolution, so they are narrower for the same time.
NARROW = Recipe(0, features=(8, 16, 32, 64, 128), patch_voxels=64**3, scan_voxels=2**20)
_WIDE = replace(_HOURS_ON_A_GPU, fewest_steps=10_000, depths=())
_MIDDLE_WIDTH = (16, 32, 64, 128, 256)
_OTHER_LADDER = [
    replace(NARROW, patch_voxels=32**3, scan_voxels=2**19),
    replace(NARROW, fewest_steps=1_000, features=_MIDDLE_WIDTH, patch_voxels=32**3),
    replace(NARROW, fewest_steps=1_800, features=_MIDDLE_WIDTH, scan_voxels=2**21),
    replace(
        _WIDE, fewest_steps=5_000, features=_MIDDLE_WIDTH, patch_voxels=96**3, step_voxels=2**21, scan_voxels=2**23
    ),
    _WIDE,
]

MOST_STEPS = 50_000
LEAST_WORK = _MINUTES.steps * _MINUTES.step_voxels
"""In voxels that pass through the network. It is all that a CPU is asked for without a budget or a number of steps."""


def ladder(planned_unet: bool) -> list[Recipe]:
    """Ever larger recipes, the same for every device."""
    return _PLANNED_LADDER if planned_unet else _OTHER_LADDER


def recipe_for_work(planned_unet: bool, work: float, steps: int | None) -> Recipe:
    """The largest recipe that gets its steps, if `work` voxels pass through the network or the run has `steps`.

    Given steps take no larger a recipe than the work would, or than the third.
    """
    recipes = _PLANNED_LADDER if planned_unet else [NARROW, *_OTHER_LADDER[2:]]
    if not planned_unet and work <= LEAST_WORK:
        return NARROW

    def steps_of(recipe: Recipe) -> int:
        return min(round(work / max(recipe.step_voxels, 2 * recipe.patch_voxels)), MOST_STEPS)

    afforded = [recipe for recipe in recipes if recipe.fewest_steps <= steps_of(recipe)]
    if steps is None:
        return replace(afforded[-1], steps=max(steps_of(afforded[-1]), NARROW.steps))
    return [recipe for recipe in recipes[: max(len(afforded), 3)] if recipe.fewest_steps <= steps][-1]
