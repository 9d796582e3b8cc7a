"""The work. Each stage is named here and imported only when a pipeline uses it."""

STAGES = {
    "crawl": "stages.crawl.stage:Crawl",
    "ingest": "stages.ingest.stage:Ingest",
    "labels": "stages.labels.stage:Labels",
    "ocr": "stages.ocr.stage:Ocr",
    "curate": "stages.curate.stage:Curate",
    "pretrain": "stages.pretrain.stage:Pretrain",
    "evaluate": "stages.evaluate.stage:Evaluate",
    "predict": "stages.predict.stage:Predict",
}
