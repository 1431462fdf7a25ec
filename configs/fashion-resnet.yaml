# A small residual convnet with batch statistics on Fashion-MNIST.
# deepgames run fashion-resnet
data: {name: fashion-mnist, evaluated: 10000}
model: {name: resnet}
player: nprop_optimiser
train: {epochs: 2, batch_size: 100}
