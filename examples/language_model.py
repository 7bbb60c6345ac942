"""Fine-tune the last two blocks of a Hugging Face language model on a text file. Requires transformers.

python -m coordinator run examples/language_model.yaml --set dataset=./book.txt
"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gradchord


class LanguageModel(gradchord.Recipe):
    class Options(gradchord.Options):
        pretrained: str = "distilbert/distilgpt2"
        tokens: int = 128

    batch_size = 4
    lr = 3e-4
    max_grad_norm = 1.0

    @classmethod
    def read(cls, path, options):
        tokenizer = AutoTokenizer.from_pretrained(options.pretrained)
        tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
        return tokens.unfold(0, options.tokens, options.tokens)

    def build(self):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(self.options.pretrained, use_cache=False)
        )
        model.requires_grad_(False).transformer.h[-2:].requires_grad_(True)
        return model

    def initialize(self, model):
        model.load_state_dict(AutoModelForCausalLM.from_pretrained(self.options.pretrained).state_dict())

    def loss(self, model, inputs, targets):
        return model(inputs, labels=inputs).loss

    def schedule(self, progress):
        return min(0.1 + 20 * progress, 1.05 - progress)

    def deployable(self, model):
        model.register_forward_hook(lambda _, inputs, outputs: outputs.logits)
        return super().deployable(model)
