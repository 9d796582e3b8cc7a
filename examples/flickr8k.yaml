# Real captions mixed with labels in every batch, as CoCa was trained, on two workers.
# SHARDMILL_DATA holds cifar10/ and flickr8k/ (Hodosh, Young and Hockenmaier 2013), whose
# train.csv and val.csv have the columns image and caption.
name: flickr8k
steps:
  captions: {stage: ingest, source: "${SHARDMILL_DATA}/flickr8k/train.csv"}
  val:      {stage: ingest, source: "${SHARDMILL_DATA}/flickr8k/val.csv"}
  labelled: {stage: labels, source: "${SHARDMILL_DATA}/cifar10/train"}
  model:
    stage: pretrain
    method: coca
    size: tiny
    from: {captions: 3, labelled: 1}
    image_size: 32
    flip: true
    max_steps: 1500
    workers: 2
  scores: {stage: evaluate, model: model, from: val, tasks: [retrieval]}
