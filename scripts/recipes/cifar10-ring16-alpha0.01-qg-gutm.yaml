format_version: 1
description: QG-GUTm with ResNet-20 (published, 66.5%)
dataset: cifar10
arch: resnet20
norm: evonorm
strategy: gossip
nodes: 16
graph: ring
alpha: 0.01
algorithm: qg-gutm:scaling=0.06
epochs: 200
batch_size: 32
lr: 0.1
