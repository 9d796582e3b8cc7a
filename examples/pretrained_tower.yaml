# CoCa on a frozen DINOv2, for a few thousand captioned photos. It downloads the tower once.
# SHARDMILL_DATA holds flickr8k/, as for flickr8k.yaml.
name: pretrained-tower
steps:
  captions: {stage: ingest, source: "${SHARDMILL_DATA}/flickr8k/train.csv"}
  val:      {stage: ingest, source: "${SHARDMILL_DATA}/flickr8k/val.csv"}
  model:
    stage: pretrain
    method: coca
    size: small
    image_tower: hf:facebook/dinov2-small
    image_size: 112
    from: captions
    flip: true
    minutes: 7.5
  scores: {stage: evaluate, model: model, from: val, tasks: [retrieval]}
