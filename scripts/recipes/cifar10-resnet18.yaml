format_version: 1
description: ResNet-18 with a 3x3 stem on CIFAR-10, 200 epochs with a cosine schedule
dataset: cifar10
arch: resnet18
norm: batch
epochs: 200
batch_size: 128
optimizer: sgd
lr: 0.1
momentum: 0.9
weight_decay: 0.0005
schedule: cosine
