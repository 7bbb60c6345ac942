model: vae.py:Vae
dataset: fashion-sample
hyperparameters: {epochs: 20}
