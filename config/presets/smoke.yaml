# A few seconds of work, to check that a cluster runs.
model: mlp
dataset: synthetic
hyperparameters: {epochs: 2}
