"""The work. Each stage is named here and imported only when a pipeline uses it."""

STAGES = {
    "ingest": "stages.ingest.stage:Ingest",
    "labels": "stages.labels.stage:Labels",
    "pretrain": "stages.pretrain.stage:Pretrain",
    "evaluate": "stages.evaluate.stage:Evaluate",
}
