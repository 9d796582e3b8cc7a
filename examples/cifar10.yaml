# Class folders to a zero-shot score, in about four minutes on two cores.
# SHARDMILL_DATA holds cifar10/train/CLASS/ and cifar10/test/CLASS/ (Krizhevsky 2009).
name: cifar10
steps:
  train:  {stage: labels, source: "${SHARDMILL_DATA}/cifar10/train"}
  test:   {stage: labels, source: "${SHARDMILL_DATA}/cifar10/test"}
  model:  {stage: pretrain, method: coca, size: tiny, from: train, minutes: 3, flip: true}
  scores: {stage: evaluate, model: model, from: test, tasks: [zero_shot]}
