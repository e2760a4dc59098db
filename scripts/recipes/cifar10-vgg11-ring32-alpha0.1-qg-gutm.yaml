format_version: 1
description: QG-GUTm with the slim VGG-11
dataset: cifar10
arch: vgg11-slim
norm: evonorm
strategy: gossip
nodes: 32
graph: ring
alpha: 0.1
algorithm: qg-gutm:scaling=0.08
epochs: 200
batch_size: 32
lr: 0.1
