format_version: 1
description: DSGD with ResNet-20 (published, 57.7%)
dataset: cifar10
arch: resnet20
norm: evonorm
strategy: gossip
nodes: 16
graph: ring
alpha: 0.1
algorithm: dsgd
epochs: 200
batch_size: 32
lr: 0.1
