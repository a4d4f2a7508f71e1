"""The stock handlers that would do nothing here, or do harm, and what to use in their place."""

from ignite import handlers as ignite_handlers
from monai import handlers as monai_handlers

_NO_SEGMENTATION = "It is not for segmentation. `medtrain predict` writes masks and probabilities."
_ADVICE: dict[type, str] = {
    ignite_handlers.EMAHandler: (
        "Nothing would use its average. Set trainer.ema to 1 - momentum, which validates and saves the average."
    ),
    ignite_handlers.TerminateOnNan: "A loss or gradient that is not finite ends the run already, and names the case.",
    ignite_handlers.MLflowLogger: "Set logging.tracker=mlflow, which continues its tracked run after a resume.",
    ignite_handlers.WandBLogger: "Set logging.tracker=wandb, which continues its tracked run after a resume.",
    ignite_handlers.FastaiLRFinder: "It runs a loop of its own. Sweep the rate, as in: -m optimizer.lr=1e-3,3e-3,1e-2",
    ignite_handlers.BatchSizeScheduler: "A run has one batch size, which decides its patches: trainer.batch_size.",
    monai_handlers.ValidationHandler: "Validation is built in. Set validation.every_steps.",
    monai_handlers.DecollateBatch: "The output is a list of samples already. Remove it.",
    monai_handlers.SmartCacheHandler: "Cases are cached on disk, and there is no SmartCacheDataset. Remove it.",
    monai_handlers.TrtHandler: "It would replace the network that is being trained. Use `medtrain export` afterwards.",
    monai_handlers.ClassificationSaver: _NO_SEGMENTATION,
    monai_handlers.ProbMapProducer: _NO_SEGMENTATION,
}


def advice_against(kind: type) -> str | None:
    """A subclass is the user's own, and may have put the fault right."""
    return _ADVICE.get(kind)
