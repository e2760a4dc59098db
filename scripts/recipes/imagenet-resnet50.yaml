format_version: 1
description: ResNet-50 on ImageNet, 90 epochs at batch 256 (He et al., 2016)
# The batch is per process. On 8 GPUs, add: --devices 8 --batch_size 32
dataset: imagenet
arch: resnet50
norm: batch
epochs: 90
batch_size: 256
workers: 8
optimizer: sgd
lr: 0.1
momentum: 0.9
weight_decay: 0.0001
schedule: imagenet
