format_version: 1
description: QG-GUTm with MobileNetV2
dataset: imagenette
arch: mobilenet_v2
norm: evonorm
strategy: gossip
nodes: 16
graph: ring
alpha: 0.1
algorithm: qg-gutm:scaling=0.03
epochs: 100
batch_size: 32
lr: 0.01
workers: 4
