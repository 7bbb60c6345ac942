# A small GAN that generates clothing images, trained on the bundled dataset.
model: dcgan
dataset: fashion-sample
hyperparameters: {epochs: 16}
