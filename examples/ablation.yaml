# CoCa's own ablation, small: the contrastive loss alone, the captioning loss alone, and both.
# SHARDMILL_DATA holds flickr8k/, as for flickr8k.yaml. Afterwards: shardmill compare ablation.yaml
name: ablation
steps:
  captions: {stage: ingest, source: "${SHARDMILL_DATA}/flickr8k/train.csv"}
  val:      {stage: ingest, source: "${SHARDMILL_DATA}/flickr8k/val.csv"}
  model:
    stage: pretrain
    method: coca
    size: small
    from: captions
    image_size: 64
    flip: true
    max_steps: 300
    validation: val
    keep: last  # So that the held-out set chooses nothing.
  scores: {stage: evaluate, model: model, from: val, tasks: [retrieval]}
sweep:
  - {model.loss_weights.contrastive: 1, model.loss_weights.caption: 0}
  - {model.loss_weights.contrastive: 0, model.loss_weights.caption: 2}
  - {model.loss_weights.contrastive: 1, model.loss_weights.caption: 2}
