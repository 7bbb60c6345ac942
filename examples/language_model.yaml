model: language_model.py:LanguageModel
dataset: ../docs/jobs.md
hyperparameters: {epochs: 3}
