"""Fine-tune the last block and a new head of a pretrained ResNet. Requires timm.

python -m coordinator run examples/fine_tune.yaml --set dataset=./one_directory_per_class
"""

import timm
import torch
from torch import nn

from gradchord import Classifier

MODEL_NAME = "resnet18.a1_in1k"


class Normalize(nn.Module):
    """Map inputs in [-1, 1] to the normalization that the pretrained weights expect."""

    def forward(self, images):
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return ((images + 1) / 2 - mean) / std


class FineTune(Classifier):
    batch_size = 32
    lr = 1e-2

    def build(self):
        resnet = timm.create_model(MODEL_NAME, num_classes=len(self.data.classes)).requires_grad_(False)
        resnet.layer4[-1].requires_grad_(True)
        resnet.fc.requires_grad_(True)
        return nn.Sequential(Normalize(), resnet).to(memory_format=torch.channels_last)

    def initialize(self, model):
        pretrained = timm.create_model(MODEL_NAME, pretrained=True, num_classes=len(self.data.classes))
        model[1].load_state_dict(pretrained.state_dict())
