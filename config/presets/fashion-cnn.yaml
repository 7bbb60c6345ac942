# A classifier for ten classes of clothing.
model: cnn
dataset: fashion-sample
hyperparameters: {epochs: 10}
