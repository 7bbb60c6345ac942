model: fine_tune.py:FineTune
dataset: {source: fashion-sample, image_size: 64}
hyperparameters: {epochs: 3}
