"""Hugging Face checkpoints, read a tensor at a time. These modules import torch."""
