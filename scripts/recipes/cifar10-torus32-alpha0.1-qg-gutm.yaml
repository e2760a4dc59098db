format_version: 1
description: QG-GUTm with ResNet-20, on what the GUT code calls the torus
dataset: cifar10
arch: resnet20
norm: evonorm
strategy: gossip
nodes: 32
graph: circulant
alpha: 0.1
algorithm: qg-gutm:scaling=0.05
epochs: 200
batch_size: 32
lr: 0.1
