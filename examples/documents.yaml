# Scans and forms to a document model and its scores, in about 13 minutes on two cores.
# SHARDMILL_DATA holds funsd/ (Jaume et al. 2019) and scans/{train,test}/CLASS/ (Harley et al. 2015).
name: documents
steps:
  scans:      {stage: ocr, source: "${SHARDMILL_DATA}/scans/train"}
  test_scans: {stage: ocr, source: "${SHARDMILL_DATA}/scans/test"}
  forms:
    stage: ocr
    source: ${SHARDMILL_DATA}/funsd/training_data/images
    annotations: ${SHARDMILL_DATA}/funsd/training_data/annotations
  test_forms:
    stage: ocr
    source: ${SHARDMILL_DATA}/funsd/testing_data/images
    annotations: ${SHARDMILL_DATA}/funsd/testing_data/annotations
  read_forms: {stage: ocr, source: "${SHARDMILL_DATA}/funsd/testing_data/images"}
  reading:    {stage: evaluate, from: read_forms, truth: test_forms, tasks: [ocr_quality]}
  model:      {stage: pretrain, method: udoc, from: [scans, forms], max_steps: 1500}
  entities:
    stage: evaluate
    model: model
    train: forms
    from: test_forms
    tasks: [entity_labelling]
    ensemble: 8
    without_pretraining: true
  classes:
    stage: evaluate
    model: model
    train: scans
    from: test_scans
    tasks: [document_classification]
    ensemble: 2
    without_pretraining: true
