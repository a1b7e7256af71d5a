"""What a quantization mode does to a real model. These modules import torch."""
